"""Follows the waits of a job from its unfinished work to where they end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from stallwatch.watchdog.engines.waits import BLOCKED, FOR_PEERS, Wait
from stallwatch.watchdog.model.evidence import Process, Snapshot
from stallwatch.watchdog.model.progress import Member, Replica
from stallwatch.watchdog.wait_graph.collectives import by_collective
from stallwatch.watchdog.wait_graph.edges import Edge, Edges
from stallwatch.watchdog.wait_graph.processes import awaits_requests, collects_output
from stallwatch.watchdog.wait_graph.threads import Thread

_MAX_DEPTH = 24
_MAX_BRANCHES = 4
_MAX_FOLLOWED = 8  # of threads that look the same


@dataclass(eq=False)
class Node:
    """Threads that look the same, and what they wait for."""

    threads: list[Thread]
    fact: str = ""
    is_guess: bool = False
    children: list[Node] = field(default_factory=list)
    """The likeliest first."""
    cycle: Edge | None = None
    """It leads back to a node above."""
    is_redundant: bool = False
    """All that it waits for stands elsewhere in the graph."""

    @property
    def thread(self) -> Thread:
        return self.threads[0]

    def likeliest_path(self) -> list[Node]:
        """Return the nodes from here to the end that best explains it."""
        path = [self]
        while path[-1].children:
            path.append(path[-1].children[0])
        return path

    def certain_leaves(self) -> list[Node]:
        """Return the ends that it reaches without a guess."""
        if not self.children:
            return [self]
        return [leaf for child in self.children if not child.is_guess for leaf in child.certain_leaves()]

    def walk(self) -> Iterator[Node]:
        """Yield this node and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()


class WaitGraph:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.edges = Edges(snapshot)
        self._visited: set[object] = set()
        starts = [Edge(thread) for thread in self._starting_threads()]
        self.roots = self._expand(starts, [], max_branches=2 * _MAX_BRANCHES)

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for root in self.roots for node in root.walk()]

    @cached_property
    def main_threads(self) -> list[Thread]:
        """One for each live process of the job."""
        return [threads[0] for threads in self.edges.job]

    @cached_property
    def ranks(self) -> list[Thread]:
        """The main threads of the ranks whose stacks were read."""
        return [main for main in self.main_threads if main.process.member.is_worker and main.frames]

    @cached_property
    def chain(self) -> list[Node]:
        """From a root to the end that best explains it."""
        if not self.roots:
            return []
        return min(self.roots, key=_order_of_end).likeliest_path()

    @property
    def end(self) -> Thread | None:
        return self.chain[-1].thread if self.chain else None

    @cached_property
    def own_end(self) -> Node | None:
        """The chain's last node that belongs to the job."""
        return _last_own(self.chain)

    @cached_property
    def cycle(self) -> list[Node]:
        """The part of the chain that is a deadlock, if any."""
        back = self.chain[-1].cycle if self.chain else None
        for depth, node in enumerate(self.chain):
            if back and _look_of(back.to) == _look_of(node.thread):
                return self.chain[depth:]
        return []

    @property
    def is_guess(self) -> bool:
        return any(node.is_guess for node in self.chain)

    @property
    def busy(self) -> list[Thread]:
        """The job's threads in the graph that run, or may."""
        own = (node.thread for node in self.nodes if not node.thread.is_outside)
        return [thread for thread in own if thread.wait in (Wait.BUSY, Wait.UNREADABLE)]

    @cached_property
    def culprits(self) -> list[Thread]:
        """One thread for each of the job's processes at the end. Ranks that all wait for each other have none."""
        end = self.own_end
        if end is None:
            return []
        if end.thread.is_idle and end.thread.process.member.is_responsive:
            return []
        if end.thread.wait in FOR_PEERS and not self._most_ranks_agree():
            return []
        by_process = {id(thread.process): thread for thread in end.threads}
        return sorted(by_process.values(), key=lambda thread: thread.process.member.rank or 0)

    @property
    def culprit_processes(self) -> list[Process]:
        return [thread.process for thread in self.culprits]

    @cached_property
    def holds_up_the_server(self) -> Thread | None:
        """A thread that keeps the GIL or the event loop, in a server that has stopped answering."""
        service = self.snapshot.service
        if service is None or service.answers:
            return None
        for thread in self.busy:
            if thread.process.member.pid == service.pid and thread.frames:
                return thread
        return None

    @cached_property
    def awaited(self) -> list[Thread]:
        """The threads on the chain, and at every other end that is reached without a guess."""
        leaves = (leaf for root in self.roots for leaf in root.certain_leaves() if not leaf.thread.is_idle)
        threads = dict.fromkeys(node.thread for node in (*self.chain, *leaves))
        return [thread for thread in threads if thread is self.end or not thread.only_supervises]

    @property
    def keeps_others_waiting(self) -> bool:
        """Whether the chain's end holds up a thread that is in the middle of its work."""
        return any(node.thread.wait in (*BLOCKED, Wait.GIL, Wait.RAY) for node in self.chain[:-1])

    @property
    def polls(self) -> bool:
        """Whether the chain ends in the sleep of a loop that waits for something, in Python or in a script."""
        if self.own_end is None or self.own_end.thread.wait is not Wait.SLEEP:
            return False
        sleeper = self.own_end.thread
        if sleeper.frames:
            return sleeper.retried_contact is not None or any(frame.polls for frame in sleeper.frames)
        return sleeper.call_site is not None and sleeper.call_site.in_polling_loop

    @property
    def reads_from_a_server(self) -> bool:
        """Whether a script reads a command's output to its end, while a server has inherited the pipe."""
        service = self.snapshot.service
        if not (service and service.is_blocked and self.end and self.end.wait is Wait.REQUESTS):
            return False
        readers = [node.thread for node in self.chain[:-1]]
        return any((own.process.script_line and own.call == "read") or collects_output(own.frames) for own in readers)

    @property
    def is_at_a_prompt(self) -> bool:
        if self.cycle:
            return False
        return any(thread.reads_a_terminal and not thread.is_outside for thread in self.awaited)

    def _most_ranks_agree(self) -> bool:
        """Return whether the ranks are in different collectives, of which one has more ranks than any other."""
        sizes = [len(group) for group in by_collective(self.ranks).values()]
        return bool(sizes) and sizes[-1] > sizes[-2]

    def _starting_threads(self) -> list[Thread]:
        """Return the threads that stand for unfinished work: a collective, an open request, or the job's end."""
        threads = [thread for own in self.edges.job for thread in own]
        if in_collectives := [thread for thread in threads if thread.wait in FOR_PEERS]:
            in_collectives.sort(key=self._nearness_to_the_culprit)
            return in_collectives + [main for main in self._top_threads() if main.wait is Wait.RAY]

        if in_control_calls := self._ranks_in_a_control_call():
            return in_control_calls

        service = self.snapshot.service
        if (overdue := self._threads_of_overdue_work(threads)) and not self.snapshot.stalled_replicas:
            return overdue
        handlers: list[Thread] = []
        # The API server only waits for a stalled scheduler, and goes on serving the other replicas.
        tops = self._stalled_schedulers()
        if not tops:
            tops = self._top_threads()
            handlers = [thread for thread in threads if thread.handles_a_request and not thread.is_idle]
        if service and not service.answers:
            tops = [main for main in self.main_threads if main.process.member.pid == service.pid] + tops
        stopped = [thread for thread in threads if thread.wait is Wait.STOPPED]
        return [*handlers, *tops, *stopped]

    def _nearness_to_the_culprit(self, thread: Thread) -> tuple[bool, bool]:
        """The chain should start at a rank that nobody waits for, and so pass through all the others."""
        rank, split = thread.process.member.rank, self.snapshot.split
        return split is not None and rank in split.ranks, rank in self._awaited_ranks

    @cached_property
    def _awaited_ranks(self) -> set[int]:
        lineup = self.snapshot.lineup
        return {rank for waiter in lineup.waiters for rank in waiter.awaited} if lineup else set()

    def _ranks_in_a_control_call(self) -> list[Thread]:
        """A scheduler hands such a call to its ranks, and only waits for them."""
        pids = {item.pid for item in self.snapshot.open_work if item.kind == "control_call"}
        ranks = [rank for rank in self.ranks if rank.process.parent_pid in pids]
        return [rank for rank in ranks if not (rank.is_idle or awaits_requests(rank.process))]

    def _threads_of_overdue_work(self, threads: list[Thread]) -> list[Thread]:
        """Return each item's tasks, or else the threads that answer for its process."""
        starts = [thread for thread in threads if thread.work]
        for item in self.snapshot.open_work:
            if not item.stacks:
                starts += self.edges.entry_of([own for own in threads if own.process.member.pid == item.pid])
        return starts

    def _stalled_schedulers(self) -> list[Thread]:
        replicas = self.snapshot.stalled_replicas
        return [main for main in self.main_threads if _schedules_one_of(replicas, main.process.member)]

    def _top_threads(self) -> list[Thread]:
        """Return the threads that answer for the processes without a parent in the job."""
        pids = {(main.process.member.host, main.process.member.pid) for main in self.main_threads}
        tops: list[Thread] = []
        beside_relays: list[Thread] = []
        for main in self.main_threads:
            process = main.process
            if (process.member.host, process.parent_pid) in pids:
                continue
            if process.member.role == "helper" and main.is_idle and not process.parent_pid:
                continue
            tops.append(main)
            # A parent that only relays its children's messages may do its own work on another thread.
            if main.wait_in_stack is Wait.MESSAGE and self.edges.children(process):
                beside_relays += self.edges.entry_of(self.edges.beside(process))[1:]
        return self.edges.ray.without_workers(beside_relays + tops)

    def _expand(self, edges: list[Edge], path: list[Node], max_branches: int = _MAX_BRANCHES) -> list[Node]:
        """Return a node for each look among the edges' threads that isn't in the graph yet, followed to its ends."""
        by_look: dict[object, Node] = {}
        for edge in edges:
            node = by_look.setdefault(_look_of(edge.to), Node([], edge.fact, edge.is_guess))
            if edge.to not in node.threads[-_MAX_FOLLOWED:]:
                node.threads.append(edge.to)
        nodes: list[Node] = []
        for look, node in by_look.items():
            is_wanted = len(nodes) < max_branches or node.thread.wait is Wait.BUSY
            if is_wanted and look not in self._visited and len(path) < _MAX_DEPTH:
                self._visited.add(look)
                self._follow(node, [*path, node])
                nodes.append(node)
        return sorted(nodes, key=_order_of_end) if path else nodes

    def _follow(self, node: Node, path: list[Node]) -> None:
        """Give the path's last node its children, or its cycle."""
        depths = {}
        for depth, above in enumerate(path):
            for thread in above.threads:
                depths[_look_of(thread), id(thread.process)] = depth

        edges = self._edges_from(node)
        for edge in edges:
            start = depths.get((_look_of(edge.to), id(edge.to.process)))
            if start is not None and _is_a_deadlock(path[start:], edge):
                node.cycle = edge
                # A cycle that is only a guess mustn't hide a thread that works.
                edges = [other for other in edges if edge.is_guess and other.to.wait is Wait.BUSY]
                break
        node.children = self._expand(edges, path)

        may_be_an_end = node.thread.wait in BLOCKED and node.thread.wait not in FOR_PEERS
        if edges and not (node.children or node.cycle or may_be_an_end):
            looks_on_the_path = {look for look, _ in depths}
            node.is_redundant = looks_on_the_path.isdisjoint(_look_of(edge.to) for edge in edges)

    def _edges_from(self, node: Node) -> list[Edge]:
        edges = dict.fromkeys(edge for thread in node.threads[:_MAX_FOLLOWED] for edge in self.edges.of(thread))
        return [edge for edge in edges if not self._is_a_poor_guess(edge, node)]

    def _is_a_poor_guess(self, edge: Edge, node: Node) -> bool:
        """A sleeper is taken to need nothing from a thread that is known to wait for it."""
        if edge.fact or not edge.is_guess:
            return False
        if node.thread.wait is not Wait.SLEEP or edge.to.wait not in BLOCKED:
            return False
        return any(back.fact and back.to in node.threads for back in self.edges.of(edge.to))


def _schedules_one_of(replicas: list[Replica], member: Member) -> bool:
    for replica in replicas:
        if replica.pid and member.pid == replica.pid:
            return True
        if not replica.pid and (member.role, member.dp) == ("engine core", replica.dp):
            return True
    return False


def _is_a_deadlock(loop: list[Node], back: Edge) -> bool:
    """Guesses close a loop in any job, so they count only between threads that are blocked in the middle of work."""
    if any(node.thread.wait in FOR_PEERS for node in loop):
        return False
    if all(node.thread.wait is Wait.MUTEX for node in loop):
        return not back.is_guess or bool(back.fact) or len(loop) > 1
    if back.is_guess:
        return False
    return all(node.thread.wait in BLOCKED for node in loop[1:] if node.is_guess)


def _look_of(thread: Thread) -> object:
    """Return a key that is equal for threads that look the same."""
    place: object
    if thread.frames:
        place = tuple(thread.frames)
    elif thread.wait is Wait.CHILD:  # a subshell has the command line of its parent
        place = thread.process.member.pid
    else:
        place = (thread.process.command, thread.name, *thread.files[:1])
    return place, thread.wait, thread.is_outside, thread.is_main and thread.is_idle


def _last_own(path: list[Node]) -> Node | None:
    return next((node for node in reversed(path) if not node.thread.is_outside), None)


def _order_of_end(node: Node) -> tuple[bool, bool, bool, bool, int]:
    """Return a key by which the node whose end explains most comes first."""
    path = node.likeliest_path()
    end = path[-1]
    is_proof = end.thread.wait is Wait.STOPPED or (end.cycle is not None and not end.cycle.is_guess)
    # What another program does says little, so the job's own last thread decides.
    thread = (_last_own(path) or end).thread
    return not is_proof, end.is_redundant, thread.is_idle, thread.runs_on_a_timer, thread.wait.order
