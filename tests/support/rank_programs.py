"""Small distributed programs with a known split, or none. A comment at the end of a line names it for the tests.

`python -m support.rank_programs FOLDER NAME...` runs them on real gloo with our hooks, each until it hangs or ends, and
leaves each one's records in `FOLDER/NAME.json`. Their ranks are forks, so torch is imported once.
"""

import json
import os
import runpy
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stallwatch.probes.records import dump
from stallwatch.probes.saved_records import read_records
from stallwatch.probes.threads import read_schedules
from stallwatch.watchdog.engine_hooks import collectives, recorder

if __name__ == "__main__":
    collectives.TorchPatcher().install()
    import torch
    import torch._dynamo  # or each rank with DDP imports it
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

PROGRAMS = {}
TRAINER = """
import types, torch, torch.distributed as dist
def train(callback):
    for step in range(8):
        control = types.SimpleNamespace(should_save=False)
        dist.all_reduce(torch.ones(4))
        callback(step, control)
        if control.should_save:
            dist.barrier()
"""


def ranks(count):
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, count))[0]


def line_of(name):
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {name}"))


def now(is_due=True):
    """Tell the runner that the program has come to its fault."""
    if is_due:
        Path("armed").touch()
    return is_due


def reduce(size=4, group=None):
    dist.all_reduce(torch.ones(size), group=group)  # helper


@ranks(4)
def extra_call_pairs_off_silently(rank):
    for step in range(12):
        if now(step == 3 and rank == 2):  # nan branch
            dist.all_reduce(torch.ones(4))  # nan call
        dist.all_reduce(torch.ones(4))
    dist.barrier()


@ranks(2)
def one_of_two_skips_a_step(rank):
    for step in range(12):
        dist.all_reduce(torch.ones(4))
        if now(step == 5 and rank == 0):  # empty batch
            continue
        dist.all_reduce(torch.ones(4))  # skipped call
    dist.barrier()


@ranks(2)
def ddp_with_a_barrier_on_one_rank(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(12):
        model(torch.ones(4)).sum().backward()
        if now(step == 6 and rank == 1):  # save branch
            dist.barrier()  # save barrier


@ranks(2)
def fsdp_skips_a_layer(rank):
    layers = [fully_shard(torch.nn.Linear(4, 4)) for _ in range(4)]
    for step in range(8):
        x = torch.ones(4)
        for depth, layer in enumerate(layers):
            if not now((rank, step, depth) == (1, 5, 2)):  # layer drop
                x = layer(x)  # dropped layer
        x.sum().backward()


@ranks(3)
def generation_ends_early(rank):
    for step in range(8):
        dist.all_reduce(torch.ones(2))
        for position in range(4):
            dist.broadcast(torch.ones(4), 1)  # next token
            dist.barrier()
            if now((rank, step, position) == (0, 5, 1)):  # end of text
                break
        reduce()


def export(rank):
    if now(rank != 0):  # only the first rank
        return
    dist.broadcast(torch.ones(4), 1)  # gathered weights


@ranks(2)
def others_return_early(rank):
    for step in range(8):
        reduce()
        if step == 5:
            export(rank)
            dist.barrier()


@ranks(2)
def stage_sends_once_more(rank):
    x = torch.ones(4)
    for step in range(12):
        if rank:
            dist.recv(x, 0)
        else:
            dist.send(x, 1)
        if now((rank, step) == (0, 4)):  # flush branch
            dist.send(x, 1)  # flush call
    dist.barrier()


@ranks(3)
def uneven_shards(rank):
    for _ in range(5 if rank == 1 else 6):  # shard loop
        reduce()
    now()
    dist.barrier()


@ranks(3)
def longer_shard(rank):
    for _ in range(7 if rank == 2 else 6):  # long loop
        reduce()
    now()
    dist.barrier()


@ranks(3)
def swallowed_error_shows_at_the_evaluation(rank):
    for step in range(12):
        try:
            torch.ones(-1 if now((rank, step) == (1, 2)) else 1)
            dist.all_reduce(torch.ones(4))  # tried call
        except RuntimeError:  # swallowed
            continue
        finally:
            if step % 8 == 7:
                dist.barrier()


@ranks(3)
def shapes_differ(rank):
    for step in range(8):
        dist.broadcast(torch.ones(9 if now(step == 4 and rank == 1) else 4), 0)
        dist.barrier()
    dist.barrier(dist.new_group()) if rank else signal.pause()


@ranks(4)
def pipeline_calls_another_group(rank):
    replicas, flags = (dist.new_subgroups(2)[0] for _ in range(2))
    x = torch.ones(4)
    for step in range(12):
        if rank < 2:
            dist.send(x, rank + 2)
            dist.recv(x, rank + 2)
        else:
            dist.recv(x, rank - 2)
            if now(step == 5 and rank == 3):  # flag branch
                dist.all_reduce(torch.ones(1), group=flags)  # flag call
            dist.send(x, rank - 2)
        reduce(group=replicas)


@ranks(3)
def stage_has_nothing_to_report(rank):
    x = torch.ones(4)
    for step in range(8):
        if rank:
            dist.recv(x, rank - 1)
        if rank < 2:
            dist.send(x, rank + 1)
        for _ in range(now(step == 5) and rank != 1):  # losses loop
            dist.all_reduce(torch.ones(1))  # losses call


@ranks(3)
def stage_drops_a_microbatch(rank):
    x = torch.ones(4)
    for step in range(8):
        for part in range(3):
            if rank:
                dist.recv(x, rank - 1)
            if now(rank == 1 and (step, part) == (4, 2)):  # dropped part
                continue
            if rank < 2:
                dist.send(x, rank + 1)  # dropped send
        dist.barrier()


@ranks(3)
def stage_sends_no_gradient(rank):
    x = torch.ones(4)
    for step in range(8):
        for _ in range(4):
            if rank:
                dist.recv(x, rank - 1)
            if rank < 2:
                dist.send(x, rank + 1)
        for part in range(4):
            if rank < 2:
                dist.recv(x, rank + 1)
            if rank and not now((rank, step, part) == (1, 5, 0)):  # no gradient
                dist.send(x, rank - 1)  # gradient send


@ranks(2)
def callback_sets_a_flag(rank):
    def on_step_end(step, control):
        if now(rank == 0 and step == 4):
            control.should_save = True  # flag set

    library = Path("site-packages/trainer.py")
    library.parent.mkdir(exist_ok=True)
    (draft := Path(f"draft-{rank}")).write_text(TRAINER)
    draft.replace(library)
    runpy.run_path(str(library.absolute()))["train"](on_step_end)


@ranks(4)
def subgroup_skip_pairs_off_line_for_line(rank):
    rows = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    columns = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    for step in range(10):
        if not now(step == 4 and rank == 3):  # idle expert
            dist.all_reduce(torch.ones(4), group=rows)  # expert call
        dist.all_reduce(torch.ones(4), group=columns)
    dist.barrier()


@ranks(3)
def chain_ends_at_a_sleeper(rank):
    x = torch.ones(4)
    for step in range(8):
        if rank:
            dist.recv(x, rank - 1)
        if now(step == 4 and rank == 0):
            signal.pause()
        if rank < 2:
            dist.send(x, rank + 1)


@ranks(3)
def roles_differ_by_design(rank):
    """Nothing splits. In the end rank 2 is only elsewhere."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with model.join():
        for _ in range(3 + rank):
            model(torch.ones(4)).sum().backward()
    for step in range(9):
        if rank:
            dist.barrier()
        if not rank:
            dist.barrier()
        if rank == step // 3:
            dist.broadcast(torch.ones(4), rank)
        else:
            dist.broadcast(torch.empty(4), step // 3)
        if (step, rank) != (5, 1):
            dist.all_reduce(torch.ones(4))
        else:
            dist.all_reduce(torch.zeros(4))
        dist.gather_object("x" * rank, [None] * 3 if rank == 0 else None)
    if now(rank == 2):
        signal.pause()
    reduce()


def _run_rank(program, rank, size, folder):
    os.chdir(folder)
    os.environ["STALLWATCH_HEARTBEAT"] = f"{folder}/heartbeat"
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        program(rank)
        recorder.stop()
    except BaseException:
        traceback.print_exc()
        now()
    signal.pause()


def _await_rest(folder, pids):
    """Save the records once the fault has come, no thread can run, and two looks agree."""
    earlier = None
    while True:
        saved = read_records(folder, dict.fromkeys(pids), patience_s=5)
        records = [own.record for own in saved if own.record.is_current]
        threads = [thread for pid in pids for thread in read_schedules(pid).values()]
        is_at_rest = all(thread.state == "S" or thread.name == "stallwatch-beat" for thread in threads)
        if is_at_rest and records == earlier and len(records) == len(pids):
            return folder.with_suffix(".json").write_text(json.dumps(dump(records)))
        earlier = records if (folder / "armed").exists() else None


def main(root, names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    jobs = {}
    try:
        for name in names:
            program, size = PROGRAMS[name]
            (folder := root / name).joinpath("ranks").mkdir(parents=True)
            jobs[folder] = []
            for rank in range(size):
                jobs[folder].append(os.fork() or _run_rank(program, rank, size, folder))
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(_await_rest, jobs, jobs.values()))
    finally:
        for pid in (pid for pids in jobs.values() for pid in pids):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or list(PROGRAMS))
