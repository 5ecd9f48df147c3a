"""Whether a wrapped server is ready, whether it owes anybody tokens, and whether they come."""

from __future__ import annotations

from collections.abc import Callable, Collection

from stallwatch.watchdog.options import WrapOptions
from stallwatch.watchdog.tracking.tracker import Service
from stallwatch.watchdog.waits import awaits_requests, stage_shown_by, works_on_a_request
from stallwatch.watchdog.wrapped.endpoints import count_clients, find_endpoints, named_endpoint
from stallwatch.watchdog.wrapped.profiles import GENERIC, Profile
from stallwatch.watchdog.wrapped.pulse import Beat, Canary, Pulse, api_key_of
from stallwatch.watchdog.wrapped.scout import Look
from stallwatch.watchdog.wrapped.transcript import News


class Serving:
    def __init__(self, options: WrapOptions, patience_s: float, note: Callable[[str], None]) -> None:
        self.service: Service | None = None
        self.url: str | None = None
        self.has_served = False
        self.needs_stacks = False
        self.expects_a_port = options.ready_url is not None
        self._ready_url = options.ready_url
        self._note = note
        self._pulse = Pulse(options.ready_url)
        self._canary = Canary(every_s=patience_s / 4) if options.canary else None
        self._beat: Beat | None = None
        self._profile = GENERIC
        self._said: set[str] = set()

    def ask(self, look: Look, profile: Profile, logged_ports: Collection[int]) -> None:
        """Blocks, so give it a thread. Call `judge` afterwards."""
        self._profile = profile
        found = (
            named_endpoint(look, self._ready_url) if self._ready_url else find_endpoints(look, profile, logged_ports)
        )
        self.expects_a_port |= bool(found or profile.default_port)
        known = self._beat and self._beat.endpoint
        if known and (known in found or any(own.local_port == known.port for _, own in look.listeners)):
            self._beat = self._pulse.take(known, profile)
        else:
            self._beat = self._pulse.find_ready(found, profile)

    def judge(self, look: Look) -> bool:
        """Returns whether there was progress."""
        if (beat := self._beat) is None:
            self.service = None
            return bool(look.movements)
        has_worked, self.url = beat.has_worked, beat.endpoint.url
        has_clients = count_clients(look, beat.endpoint) > 0
        is_due = self._owes_tokens(beat, look, has_clients)
        self.has_served |= has_worked or is_due or self._canary is not None
        if self._canary:
            has_worked |= self._canary.tend(beat.endpoint, api_key_of(look.nodes, self._profile), has_worked)
            is_due |= self._canary.is_out
        self.service = Service(beat.endpoint.pid, beat.answers, is_due)
        self.needs_stacks = not has_worked and (self.service.is_work_due or has_clients or bool(beat.in_flight))
        self._mention_blind_spots(beat)
        return has_worked or _compiles(look) or (not self._sees_tokens and bool(look.movements))

    def hear(self, news: News) -> bool:
        self.has_served |= news.serves
        return news.serves and not self._sees_tokens

    def is_at(self, pid: int) -> bool:
        return self._beat is not None and self._beat.endpoint.pid == pid

    @property
    def _sees_tokens(self) -> bool:
        """If not, as when it is too busy to answer, any sign of work has to do."""
        return self._beat is not None and self._beat.in_flight is not None

    def _owes_tokens(self, beat: Beat, look: Look, has_clients: bool) -> bool:
        """Engines set their gauges after a step. So these miss a first step that hangs, and may lag when idle."""
        sampled = look.processes if look.has_fresh_stacks else []
        if self._profile.default_port and any(map(works_on_a_request, sampled)):
            return True
        may_lag = any(map(awaits_requests, sampled)) or (self._profile.gauges_lag and not has_clients)
        return bool(beat.in_flight) and not may_lag

    def _mention_blind_spots(self, beat: Beat) -> None:
        hint = self._profile.metrics_hint
        if self._canary and self._canary.complaint:
            self._say_once("canary", f"The canary gets no token ({self._canary.complaint}), so it proves nothing.")
        elif beat.answers and beat.in_flight is None and not self._canary:
            remedy = f"In its command {hint}, or give" if hint else "Give"
            text = f"The server shows no token metrics, so a stall behind its port may go unseen. {remedy} --canary."
            self._say_once("metrics", text)

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._note(text)


def _compiles(look: Look) -> bool:
    """In a child, or in the process's own Python code."""
    explorers = {each.pid for each in look.movements if each.kind == "stacks"}
    in_python = (each for each in look.processes if each.member.pid in explorers)
    return any(each.kind == "compile" for each in look.movements) or any(
        stage_shown_by(each.main_frames) == "compile" for each in in_python
    )
