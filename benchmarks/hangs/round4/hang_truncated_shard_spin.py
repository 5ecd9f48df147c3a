"""A record reader does not notice the end of a truncated shard and spins on empty reads."""

from pathlib import Path


def read_exactly(stream, size):
    data = b""
    while len(data) < size:  # guilty
        data += stream.read(size - len(data))  # guilty
    return data


Path("shard.bin").write_bytes(bytes(2500))
with open("shard.bin", "rb") as shard:
    for record in range(3):
        print(record, len(read_exactly(shard, 1000)), flush=True)
