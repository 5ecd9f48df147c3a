"""The parent joins a child that cannot exit until its large result is read."""

import multiprocessing


def embed(results):
    results.put(bytes(4_000_000))  # guilty


if __name__ == "__main__":
    results = multiprocessing.Queue()
    worker = multiprocessing.Process(target=embed, args=(results,))
    worker.start()
    worker.join()  # guilty
    print(len(results.get()))
