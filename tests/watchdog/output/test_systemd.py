"""Notifications, to a systemd that is too busy to take them."""

import contextlib
import socket
import uuid

from stallwatch.watchdog.output.status import unwatched_notice
from stallwatch.watchdog.output.systemd import Systemd


def drain(manager):
    lines = []
    with contextlib.suppress(BlockingIOError):
        while True:
            lines += manager.recv(4096, socket.MSG_DONTWAIT).decode().splitlines()
    return lines


def fill(address):
    with contextlib.suppress(BlockingIOError):
        while True:  # a socket for each, or the sender's buffer might fill before the queue does
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other_unit:
                other_unit.sendto(b"STATUS=Another unit", socket.MSG_DONTWAIT, address)


def test_readiness_that_met_a_full_queue_is_sent_again_and_arrives_once(monkeypatch):
    name = f"stallwatch-test-{uuid.uuid4()}"
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    systemd, ready = Systemd(act_after_s=180), unwatched_notice(can_serve=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        fill(f"\0{name}")
        systemd.publish(ready)
        assert set(drain(manager)) == {"STATUS=Another unit"}

        systemd.publish(ready)
        assert drain(manager) == ["STATUS=Ready", "READY=1"]

        for notice in (unwatched_notice(can_serve=False), ready):
            systemd.publish(notice)
        assert [line.partition("=")[0] for line in drain(manager)] == ["STATUS", "STATUS"]
