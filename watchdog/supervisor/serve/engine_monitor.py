"""Follows our engine: by its heartbeats, and from outside for the progress that sends none."""

from __future__ import annotations

import json
from concurrent.futures import Future

from stallwatch.probes.counters import read_counters
from stallwatch.probes.deadline import run_in_daemon_thread
from stallwatch.watchdog.collect.hosts.remote_hosts import RemoteHosts
from stallwatch.watchdog.model.evidence import Process
from stallwatch.watchdog.model.options import StallTimeouts
from stallwatch.watchdog.model.progress import Member, Progress
from stallwatch.watchdog.monitor.activity import ActivityMeter
from stallwatch.watchdog.monitor.gpu_activity import GpuActivity
from stallwatch.watchdog.monitor.job_monitor import SAMPLE_INTERVAL_S, JobMonitor
from stallwatch.watchdog.monitor.messages import Heartbeat
from stallwatch.watchdog.output.status import Notice

_MAX_LISTED = 128  # a notice has to fit in one message


class EngineMonitor(JobMonitor):
    def __init__(self, timeouts: StallTimeouts) -> None:
        super().__init__(timeouts)
        self.remote_hosts = RemoteHosts(self.tracker)
        self._activity = ActivityMeter()
        self._gpus = GpuActivity(timeouts)
        self._sampling: Future[bool] | None = None

    def expect_api_server(self, pid: int) -> None:
        self.tracker.expect(pid, "front", None, self.clock.now())

    def on_heartbeat(self, pid: int, beat: Heartbeat, now: float) -> None:
        self.tracker.on_heartbeat(pid, beat, now)
        self.remote_hosts.call(beat)

    def close(self) -> None:
        self.remote_hosts.close()
        self.channel.close()

    def poll(self) -> Progress:
        now = self.listen()
        self.remote_hosts.feed(now)
        if self.is_sample_due(now):
            for pid in self.tracker.live_pids():
                self.tracker.observe(pid, read_counters(pid), now)
            front = self.progress.api_server
            # While heartbeats come, there is no need to sample.
            if front and self._sampling is None and self.progress.quiet_s >= SAMPLE_INTERVAL_S:
                self._sampling = run_in_daemon_thread(
                    lambda: self._has_moved(front) or self._gpus.has_moved(self.progress)
                )
        if self._sampling and self._sampling.done():
            if not self._sampling.exception() and self._sampling.result():
                self.tracker.note_movement(now)
            self._sampling = None
        return self.conclude(now)

    def send_notice(self, notice: Notice) -> None:
        front = self.progress.api_server
        # An API server that is starting or frozen reads nothing, and would later find a queue of stale notices.
        if front and front.pid and (notice.api_server_answers or notice.ending):
            lists = {name: notice.status[name][:_MAX_LISTED] for name in ("processes", "culprits")}
            self.channel.tell(front.pid, json.dumps(vars(notice) | {"status": notice.status | lists}).encode())

    def _has_moved(self, front: Member) -> bool:
        """Its ranks' other work shows in heartbeats, and its clients' traffic is no progress."""
        kinds = ("compile", "download") if front.stage == "download" else ("compile",)
        return any(each.kind in kinds for each in self._activity.measure([Process(front)]))
