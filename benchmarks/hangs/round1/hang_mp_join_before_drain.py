"""The parent joins a child before reading the big result that the child put on a queue."""

import multiprocessing as mp


def embed(q):
    q.put(b"x" * 5_000_000)  # guilty


if __name__ == "__main__":
    q = mp.Queue()
    p = mp.Process(target=embed, args=(q,))
    p.start()
    print("embedding", flush=True)
    p.join()  # guilty
    print(len(q.get()))
