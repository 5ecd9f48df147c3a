"""Whether a wrapped server is ready, whether it owes anybody tokens, and whether they come."""

from __future__ import annotations

from collections.abc import Callable, Collection

from stallwatch.watchdog.engines.frames import stage_in
from stallwatch.watchdog.engines.profile import GENERIC, EngineProfile
from stallwatch.watchdog.model.options import WrapOptions
from stallwatch.watchdog.model.progress import Replica, Service
from stallwatch.watchdog.monitor.endpoints import (
    count_clients,
    find_endpoints,
    is_headless,
    is_idle_headless_node,
    named_endpoint,
)
from stallwatch.watchdog.monitor.health import Canary, Gauges, Health, HealthProbe, HealthStep, api_key_of
from stallwatch.watchdog.monitor.log_stream import LogEvents
from stallwatch.watchdog.monitor.replicas import ReplicaTracker, replicas_in_metrics
from stallwatch.watchdog.monitor.requests import OwedWork, open_requests
from stallwatch.watchdog.monitor.sampler import Sample
from stallwatch.watchdog.wait_graph.processes import awaits_requests, works_on_a_request

_SLOW_STEP_S = 1


class ServiceMonitor:
    def __init__(self, options: WrapOptions, timeout_s: float, note: Callable[[str], None]) -> None:
        self.service: Service | None = None
        self.url: str | None = None
        self.has_served = False
        self.needs_stacks = False
        self.expects_a_port = options.ready_url is not None
        self.replicas = ReplicaTracker()
        self.note = note
        self._ready_url = options.ready_url
        self._gauges: dict[int, Gauges] = {}
        self._health_step = HealthStep()
        self._probe = HealthProbe(options.ready_url)
        self._canary = Canary(every_s=timeout_s / 4) if options.canary else None
        self._health: Health | None = None
        self._profile = GENERIC
        self._owed = OwedWork()
        self._said: set[str] = set()

    def ask(self, sample: Sample, profile: EngineProfile, logged_ports: Collection[int]) -> None:
        """Blocks, so give it a thread. Call `judge` afterwards."""
        self._profile = profile
        found = (
            named_endpoint(sample, self._ready_url)
            if self._ready_url
            else find_endpoints(sample, profile, logged_ports)
        )
        self.expects_a_port |= bool(found or profile.default_port)
        known = self._health and self._health.endpoint
        if known and (known in found or any(own.local_port == known.port for _, own in sample.listeners)):
            self._health = self._probe.take(known, profile)
        else:
            self._health = self._probe.find_ready(found, profile)

    def judge(self, sample: Sample, now: float) -> bool:
        """Returns whether there was progress."""
        if sample.movements:
            self.replicas.note_movement(now, only_control_calls=not compiles(sample))
        if (health := self._health) is None:
            return self._judge_without_a_port(sample)
        has_worked, self.url = health.has_worked, health.endpoint.url if health.endpoint.port else None
        has_clients = count_clients(sample, health.endpoint) > 0
        replicas = self._update_replicas(health, sample, now)
        is_due = any(each.is_due for each in replicas) or self._owes_tokens(health, sample, has_clients)
        has_worked |= self.replicas.is_in_control_call and bool(sample.movements)
        if self._profile.health_runs_a_step and not self._canary:
            is_wanted = has_clients and not (has_worked or is_due or self.replicas.is_in_control_call)
            is_due |= self._health_step.is_overdue(health.endpoint, is_wanted)
        sees_requests = self._sees_tokens or self.replicas.has_heartbeats
        self.has_served |= has_worked or is_due or self._canary is not None or not sees_requests  # or it may have
        if self._canary:
            has_worked |= self._canary.poll(health.endpoint, api_key_of(sample.nodes, self._profile), has_worked)
            is_due |= self._canary.is_out
        requests, num_open, is_blocked = [], 0, False
        if not (self._sees_tokens or self._profile.default_port or is_due):
            requests = open_requests(sample.processes, health.endpoint.port)
            owed = {*((each.inode, each.bytes_received) for each in requests), *sample.blocked.handlers}
            has_worked |= self._owed.has_advanced(frozenset(owed | sample.blocked.certain_ends))
            num_open = len(requests) or len(sample.blocked.handlers)
            is_due, is_blocked = bool(owed), bool(sample.blocked.certain_ends)
        oldest_s = requests[0].since_received_s or 0 if requests else 0
        self.service = Service(health.endpoint.pid, health.answers, is_due, num_open, oldest_s, is_blocked)
        if self.replicas.has_heartbeats and health.answers:  # their steps say more than stacks would
            self.needs_stacks = False
        else:
            self.needs_stacks = not has_worked and (self.service.is_work_due or has_clients or bool(health.in_flight))
        self.needs_stacks |= any(each.quiet_s >= _SLOW_STEP_S for each in replicas)
        self._warn_of_missing_metrics(health)
        return has_worked or compiles(sample) or (not self._sees_tokens and bool(sample.movements))

    def _update_replicas(self, health: Health, sample: Sample, now: float) -> list[Replica]:
        processes = sample.processes if sample.has_fresh_stacks else []
        self.replicas.on_metrics(replicas_in_metrics(self._gauges, health.replicas, processes, self._profile), now)
        self._gauges = health.replicas
        return self.replicas.replicas(now)

    def _judge_without_a_port(self, sample: Sample) -> bool:
        """A headless node is ready once its workers wait in their loops, and owes work whenever they don't."""
        is_idle = is_idle_headless_node(sample, self._profile)
        is_up = is_idle or (self.service is not None and is_headless(sample, self._profile))
        self.service = Service(sample.nodes[0].pid, True, not is_idle) if is_up else None
        self.needs_stacks = is_up and not (is_idle or sample.movements)
        self.has_served |= is_up
        return bool(sample.movements)

    def on_log_events(self, events: LogEvents) -> bool:
        self.has_served |= events.serves
        return events.serves and not self._sees_tokens

    def is_at(self, pid: int) -> bool:
        return self._health is not None and self._health.endpoint.pid == pid

    @property
    def _sees_tokens(self) -> bool:
        """If not, as when it is too busy to answer, any sign of work has to do."""
        return self._health is not None and self._health.in_flight is not None

    def _owes_tokens(self, health: Health, sample: Sample, has_clients: bool) -> bool:
        """Engines set their gauges after a step. So these miss a first step that hangs, and may lag when idle."""
        if self.replicas.has_heartbeats:
            return False  # they know when it is paused
        sampled = sample.processes if sample.has_fresh_stacks else []
        if self._profile.default_port and any(map(works_on_a_request, sampled)):
            return True
        may_lag = any(map(awaits_requests, sampled)) or (self._profile.gauges_lag and not has_clients)
        return bool(health.in_flight) and not may_lag

    def _warn_of_missing_metrics(self, health: Health) -> None:
        hint = self._profile.metrics_hint
        if self._canary and self._canary.complaint:
            self._say_once("canary", f"The canary gets no token ({self._canary.complaint}), so it proves nothing.")
        elif health.answers and health.in_flight is None and not (self._canary or self.replicas.has_heartbeats):
            remedy = f"In its command {hint}, or give" if hint else "Give"
            text = f"The server shows no token metrics, so a stall behind its port may go unseen. {remedy} --canary."
            self._say_once("metrics", text)

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.note(text)


def compiles(sample: Sample) -> bool:
    """In a child, or in the process's own Python code."""
    advancing = {each.pid for each in sample.movements if each.kind == "stacks"}
    in_python = (each for each in sample.processes if each.member.pid in advancing)
    return any(each.kind == "compile" for each in sample.movements) or any(
        stage_in(each.main_frames) == "compile" for each in in_python
    )
