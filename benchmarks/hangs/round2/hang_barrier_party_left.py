"""One of three worker processes returns early on an empty shard, and the rest wait at the barrier."""

import multiprocessing as mp


def run(shard, barrier):
    if not shard:
        return  # guilty
    print("sum", sum(shard), flush=True)
    barrier.wait()  # guilty


if __name__ == "__main__":
    b = mp.Barrier(3)
    ps = [mp.Process(target=run, args=(s, b)) for s in ([1, 2], [], [3])]
    for p in ps:
        p.start()
    for p in ps:
        p.join()
