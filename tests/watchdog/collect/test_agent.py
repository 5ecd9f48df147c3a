"""A real agent, and the watchdog's line to it, over loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from stallwatch.probes.counters import read_counters
from stallwatch.probes.deadline import Unavailable, python_module
from stallwatch.watchdog.collect.hosts.client import AgentClient
from stallwatch.watchdog.collect.hosts.updates import Update, UpdateReader, UpdateWriter
from stallwatch.watchdog.heartbeat import ADDRESS_VARIABLE, authenticated
from stallwatch.watchdog.model.options import StallTimeouts
from stallwatch.watchdog.monitor.messages import AgentAddress, Heartbeat, StageCount
from stallwatch.watchdog.monitor.tracker import HOST_SILENCE_S, Tracker
from support.server import wait_for

RANK = "import sys\nfrom stallwatch.watchdog.heartbeat import describe, stage\n"
RANK += "describe(role='rank')\nwith stage('warmup'): sys.stdin.read()"


def test_an_agent_tells_only_those_with_the_secret_and_its_end_is_not_its_hosts():
    with contextlib.ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address, fd = listener.getsockname(), listener.fileno()
            command = python_module("stallwatch.watchdog.collect.hosts.agent", str(fd))
            agent = stack.enter_context(subprocess.Popen(command, pass_fds=[fd], stdin=-1, stdout=-1, text=True))
        print("the secret", file=agent.stdin, flush=True)
        environment = os.environ | {ADDRESS_VARIABLE: agent.stdout.readline().strip(), "HF_TOKEN": "not for others"}
        rank = stack.enter_context(subprocess.Popen([sys.executable, "-c", RANK], env=environment, stdin=-1))
        stack.enter_context(socket.create_connection(address))  # a caller that says nothing holds nobody up
        with pytest.raises(ConnectionError, match="secret"):
            authenticated(socket.create_connection(address), "another job's", is_caller=True)
        stack.callback((line := AgentClient(AgentAddress("ash", *address, 1), "the secret")).close)

        wait_for(lambda: any(beat.stages == [StageCount("warmup")] for p in line.updates.copy() for _, beat in p.beats))
        (seen,) = wait_for(lambda: [each for each in line.collect().processes if each.state])
        assert (seen.member.pid, seen.state.environment["HF_TOKEN"]) == (rank.pid, "[redacted]")

        agent.stdin.close()
        assert agent.wait() == 0
        wait_for(lambda: not line.is_open and line.host_answers())
        with pytest.raises(Unavailable, match="is lost"):
            line.collect()


def test_heartbeats_arrive_as_they_were_though_most_travel_as_two_counts():
    def beat(work, name, done, **more):
        return Heartbeat(work, [StageCount("import"), StageCount(name, done, 9, "B")], "rank", 3, **more)

    sent = [
        Heartbeat(),
        beat(1, "a", 0),
        beat(2, "a", 4),
        beat(3, "b", 4),
        beat(4, "b", 5, facts={"x": "y"}),
        Heartbeat(5),
    ]
    counters, writer, reader = {7: read_counters(os.getpid()), 8: None}, UpdateWriter(), UpdateReader()
    messages = [json.loads(writer.write([(7, each), (7, each)], counters, False)) for each in sent]
    assert list(map(reader.read, messages)) == [Update([(7, each)], list(counters.items()), False) for each in sent]
    assert messages[2]["beats"] == [[7, [2, 4]]]


def test_hosts_share_pids_and_one_that_falls_silent_is_trouble_even_when_idle():
    tracker, agents = Tracker(StallTimeouts()), [AgentAddress(name, "", 1, 1) for name in ("ash", "elm")]
    front = Heartbeat(role="front", rank_pids=[7, 7], agents=agents, answers_http=True)

    def at(now, *hosts):
        tracker.on_heartbeat(7, front, now)
        for host in hosts:
            tracker.note_answer(host, now)
        return tracker.progress(now)

    assert [(each.rank, each.host) for each in at(0, "ash", "elm").members] == [(None, None), (0, "ash"), (1, "elm")]
    assert tracker.pids() == [7] and at(HOST_SILENCE_S - 1, "ash").condition == "ready"
    assert (at(8, "ash").condition, at(8, "ash").silent_hosts) == ("silent", {"elm": 8})
    assert at(9, "ash", "elm").condition == "ready"
