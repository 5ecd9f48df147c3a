"""`stallwatch watch --head` on two hosts that are network namespaces."""

import socket

from stallwatch.probes.sockets import socket_beside
from support.hosts import Hosts
from support.server import PATIENCE_S
from support.watched import Watched

SECRET = "a token for this test"


class WatchedNode(Watched):
    def __init__(self, hosts, node, folder, command, *options, env=None):
        self.host_pid = hosts.pids[node]
        environment = {"STALLWATCH_SECRET": SECRET, "GLOO_SOCKET_IFNAME": f"net{node}", "NODE": str(node)}
        environment["MASTER_PORT"] = "29500"  # which keeps health checks away from the rendezvous
        prefix = [*hosts.on(node), f"--wd={folder}"]
        super().__init__(folder, command, *options, env=environment | (env or {}), prefix=prefix)

    def dial(self, address):
        link = socket_beside(self.host_pid, socket.AF_INET, socket.SOCK_STREAM)
        link.settimeout(PATIENCE_S)
        try:
            link.connect(address)
        except OSError:
            link.close()
            raise
        return link

    def connect(self):
        connection = super().connect()
        connection.sock = self.dial(("127.0.0.1", self.port))
        return connection


class Nodes(Hosts):
    def __init__(self, folder, resolves_to=None):
        super().__init__(folder, resolves_to)
        self._count = 0

    def resolve(self, node, address):
        """Each also knows the other's name."""
        super().resolve(node, address)
        with (self.folder / f"hosts-{node}").open("a") as hosts:
            hosts.write(f"10.1.0.{2 - node} node-{1 - node}\n")

    def watch(self, node, command, *options, env=None):
        self._count += 1
        folder = self.folder / f"node-{node}-{self._count}"
        job = WatchedNode(self, node, folder, command, "--head", "node-0", *options, env=env)
        self.callback(job.kill)
        return job

    def watch_both(self, command, *options):
        """The same command line on each."""
        return [self.watch(node, command, *options) for node in (0, 1)]

    def set_link(self, state):
        self.run(1, f"ip link set net1 {state}")
