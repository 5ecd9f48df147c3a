"""A simulated GPU host. Its state is a folder of one-value files, which all its processes and the mock NVML read."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest import mock

FOLDER_VARIABLE = "SIMULATED_GPUS"
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    memory_bytes: int


H100 = Card("Simulated H100", 90, 80 << 30)
A100 = Card("Simulated A100", 80, 40 << 30)
T4 = Card("Simulated T4", 75, 15 << 30)
V100 = Card("Simulated V100", 70, 16 << 30)


class Settings:
    """Of one card, or of the driver. An absent one is 0.

    A card's faults in NVML: `delay_us` for each call, `stuck_from_call` and `lost_from_call` (counted from 1 in each
    process), `ecc_errors` and `mig`. With `blocking_sync`, a wait for it sleeps and costs no CPU.
    The driver's: `cuda_version`, `init_error`, and `pid_offset`, with which NVML
    gives the pids of another namespace.
    """

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, **values):
        for name, value in values.items():
            draft = self.folder / f"{name}.{os.getpid()}"
            draft.write_text(str(value))
            draft.replace(self.folder / name)

    def text(self, name):
        try:
            return (self.folder / name).read_text()
        except FileNotFoundError:
            return ""

    def number(self, name):
        return int(self.text(name) or 0)


class SimulatedCard(Settings):
    def hang(self, during="kernel", memory_busy=0):
        """The next `kernel`, `capture` or `nccl_init` lasts until `resume`. If memory is busy, it is only slow."""
        self.set(memory_busy=memory_busy, **{f"hangs_in_{during}": 1})
        for process in (self.folder / "processes").iterdir():
            if process.read_text().startswith("100"):  # it waits already
                process.write_text(f"100 {memory_busy}")

    def resume(self):
        for flag in self.folder.glob("hangs_in_*"):
            flag.unlink()

    def hang_flag(self, during):
        """The file that exists for as long as the hang lasts, or None."""
        flag = f"{self.folder}/hangs_in_{during}"
        return flag if os.access(flag, os.F_OK) else None

    def report_use(self, busy=0, memory_busy=0):
        """By this process."""
        (self.folder / "processes" / str(os.getpid())).write_text(f"{busy} {memory_busy}")


class SimulatedHost:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.driver = Settings(self.folder / "driver")
        self.cards = [SimulatedCard(self.folder / str(index)) for index in range(self.driver.number("num_cards"))]

    @classmethod
    def create(cls, folder, cards):
        (folder / "driver").mkdir(parents=True)
        Settings(folder / "driver").set(num_cards=len(cards), version="580.95.05", cuda_version=13000)
        for index, card in enumerate(cards):
            (folder / f"{index}/processes").mkdir(parents=True)
            Settings(folder / str(index)).set(uuid=f"GPU-{index:08d}-0000-0000-0000-000000000000", **asdict(card))
        compiler = ["gcc", "-shared", "-fPIC", _HERE / "nvml.c", "-o", folder / "driver/libnvidia-ml.so.1"]
        subprocess.run(compiler, check=True)
        return cls(folder)

    @property
    def environment(self):
        """Any Python process that has it finds these cards, through torch and through NVML."""
        paths = {"PYTHONPATH": _HERE / "site", "LD_LIBRARY_PATH": self.driver.folder}
        prefixed = {name: f"{path}:{os.environ.get(name, '')}".rstrip(":") for name, path in paths.items()}
        return {FOLDER_VARIABLE: str(self.folder), **prefixed}

    @contextlib.contextmanager
    def for_children(self):
        with mock.patch.dict(os.environ, self.environment):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            yield self


if __name__ == "__main__":
    # `python host.py NUM_CARDS COMMAND...` runs any command on simulated H100s.
    with tempfile.TemporaryDirectory() as scratch:
        host = SimulatedHost.create(Path(scratch), [H100] * int(sys.argv[1]))
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | host.environment))
