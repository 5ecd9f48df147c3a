"""One process's view of the simulated cards: its contexts, its memory, and the order of its work.

Work is computed at once, on the CPU. Only what the host may see of it is deferred: an asynchronous copy arrives when
it is awaited, and a wait for work that was queued behind a hang lasts as long as the hang.
"""

import contextlib
import os
import sys
import time
import types
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import _disable_current_modes

TORCH_CUDA_VERSION = 13000
OLDEST_CAPABILITY = 75  # that torch's builds for that CUDA have kernels for
current = None
"""The `Runtime`, while the simulation is installed."""


@contextlib.contextmanager
def on_the_host():
    """Tensors are the plain CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def device_of(tensor):
    """Its CUDA index, or None on the host. A storage keeps its attributes for as long as any view of it lives."""
    return getattr(tensor.untyped_storage(), "cuda_index", None)


def poison(tensor):
    """NaN in any float, and -1 in any integer."""
    tensor.untyped_storage().fill_(0xFF)


def _spin(flag, sleeps):
    while os.access(flag, os.F_OK):
        time.sleep(0.01) if sleeps else os.sched_yield()


def spin_in(code, flag, sleeps):
    """Busy-waits as CUDA does, under the frame that a stack dump shows of the real wait."""
    names = ("co_filename", "co_name", "co_qualname", "co_firstlineno")
    place = {name: getattr(code, name) for name in names if hasattr(code, name)}
    types.FunctionType(_spin.__code__.replace(**place), globals())(flag, sleeps)


def calling_code():
    frame = sys._getframe()
    while os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):  # noqa: PTH120
        frame = frame.f_back
    return frame.f_code


class Runtime:
    def __init__(self, host):
        self.host = host
        self.index = 0
        self.capture = None
        self.num_syncs = Counter()
        self.kernels_loaded = set()
        """A real card loads or compiles each on its first use."""
        self.allocated_bytes, self.peak_bytes = Counter(), Counter()
        self._contexts = {}
        self._initialised_in = None
        self._copies = []
        self._hang_flag = None

    @property
    def cards(self):
        names = os.environ.get("CUDA_VISIBLE_DEVICES")
        by_name = {name: card for n, card in enumerate(self.host.cards) for name in (str(n), card.text("uuid"))}
        return self.host.cards if names is None else [by_name[name] for name in names.split(",") if name in by_name]

    @property
    def card(self):
        return self.context(self.index)[0]

    def why_unusable(self):
        if (version := self.host.driver.number("cuda_version")) < TORCH_CUDA_VERSION:
            return f"The NVIDIA driver on your system is too old (found version {version})."
        return None if self.cards else "No CUDA GPUs are available"

    def initialise(self):
        if self._initialised_in is None and (reason := self.why_unusable()):
            raise RuntimeError(reason)
        if self._initialised_in not in (None, os.getpid()):
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        self._initialised_in = os.getpid()

    def resolve(self, device):
        """The CUDA index of anything that torch takes for a device, or None."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return None if device.type != "cuda" else self.index if device.index is None else device.index

    def context(self, index):
        self.initialise()
        if index not in self._contexts:
            if index >= len(self.cards):
                raise RuntimeError("CUDA error: invalid device ordinal")
            (card := self.cards[index]).report_use()
            self._contexts[index] = card, card.number("capability"), card.number("memory_bytes")
        return self._contexts[index]

    def allocate(self, tensor, index):
        storage = tensor.untyped_storage()
        if device_of(tensor) is None:
            size, capacity = storage.nbytes(), self.context(index)[2]
            if self.allocated_bytes[index] + size > capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            storage.cuda_index = index
            self.allocated_bytes[index] += size
            self.peak_bytes[index] = max(self.peak_bytes[index], self.allocated_bytes[index])
            weakref.finalize(storage, self.allocated_bytes.subtract, {index: size}).atexit = False

    def launch(self, kernel, index, peers=()):
        """`peers`: the cards that a collective waits for."""
        card, capability, _ = self.context(index)
        if capability < OLDEST_CAPABILITY:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        self.kernels_loaded.add(kernel)
        for each in () if self.capture else (card, *peers):
            if flag := each.hang_flag("kernel"):
                self._hang_flag = flag
                card.report_use(100, card.number("memory_busy") if each is card else 0)
                break

    def copy_later(self, destination):
        """`destination` is on the host, and holds the values that are to arrive."""
        self._copies.append((destination, destination.clone()))
        destination.fill_(torch.nan if destination.is_floating_point() else -7)

    def mark(self):
        """What an event that is recorded now stands for."""
        return list(self._copies), self._hang_flag

    def synchronize(self, what, code=None, mark=None):
        if self.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
        self.num_syncs[what] += 1
        copies, flag = mark or self.mark()
        if flag:
            self.wait_out(flag, code or calling_code())
        arrived = {id(copy) for copy in copies}
        with on_the_host(), torch.inference_mode():
            for destination, values in (copy for copy in self._copies if id(copy) in arrived):
                destination.copy_(values)
        self._copies = [copy for copy in self._copies if id(copy) not in arrived]

    def wait_out(self, flag, code):
        spin_in(code, flag, self.card.number("blocking_sync"))
        self._hang_flag = None
        self.card.report_use()
