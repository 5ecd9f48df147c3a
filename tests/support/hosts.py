"""Hosts made of network namespaces. They reach each other, and nothing else."""

import contextlib
import shutil
import subprocess

from support.server import wait_for

NEW_HOST = ["unshare", "--net", "--uts", "--mount"]


def can_make_hosts():
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_tools and subprocess.run([*NEW_HOST, "true"], capture_output=True).returncode == 0


class Hosts(contextlib.ExitStack):
    """Node N is `node-N`, and has 10.1.0.(N+1) on `netN`. Its name resolves to that, unless `resolves_to` has it."""

    def __init__(self, folder, resolves_to=None):
        super().__init__()
        self.pids = []
        self.folder = folder
        for node in (0, 1):
            hosts = folder / f"hosts-{node}"
            self.resolve(node, (resolves_to or {}).get(node, f"10.1.0.{node + 1}"))
            script = f'hostname node-{node} && mount --bind "$0" /etc/hosts && ip link set lo up && echo && read _'
            holder = subprocess.Popen([*NEW_HOST, "sh", "-c", script, hosts], stdin=-1, stdout=-1)
            self.pids.append(self.enter_context(holder).pid)
            assert holder.stdout.readline()
        self.run(0, f"ip link add net0 type veth peer name net1 netns {self.pids[1]}")
        for node in (0, 1):
            self.run(node, f"ip addr add 10.1.0.{node + 1}/24 dev net{node} && ip link set net{node} up")
        for node in (0, 1):
            self._await_carrier(node, f"net{node}")

    def on(self, node):
        return ["nsenter", f"--target={self.pids[node]}", "--net", "--uts", "--mount"]

    def run(self, node, script):
        subprocess.run([*self.on(node), "sh", "-c", script], check=True)

    def resolve(self, node, address):
        """What the node's own name resolves to from now on."""
        (self.folder / f"hosts-{node}").write_text(f"127.0.0.1 localhost\n{address} node-{node}\n")

    def add_dead_end(self, node, name, address):
        """An interface that is up and leads nowhere."""
        self.run(node, f"ip link add {name} type veth peer name {name}-end && ip link set {name}-end up")
        self.run(node, f"ip addr add {address} dev {name} && ip link set {name} up")
        self._await_carrier(node, name)

    def _await_carrier(self, node, name):
        wait_for(lambda: b"state UP" in subprocess.check_output([*self.on(node), "ip", "link", "show", name]))
