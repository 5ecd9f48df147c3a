"""Has each signal reach the job exactly once."""

from __future__ import annotations

import contextlib
import resource
import signal
import subprocess

from stallwatch.probes import children

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_DELIVERY_S = 0.1


def signals_to_forward() -> list[int]:
    """One that is ignored, as under `nohup`, stays ignored, and the job inherits that."""
    return [number for number in FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]


class GroupSignalDetector:
    """Tells whether a signal went to us alone, or to the whole group, as from Ctrl-C, `timeout`, Slurm or systemd.

    The kernel doesn't say, and many servers take a second signal as the order to skip their clean-up. So an idle
    `cat` stands in the group, and its death is the answer.
    """

    def __init__(self) -> None:
        self._cat = self._start()

    def saw(self, number: int) -> bool:
        if self._cat is None:
            return False
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._cat.wait(_DELIVERY_S)
        code = self._cat.returncode
        if code is not None:
            self.close()
            self._cat = self._start()
        return code == -number

    def close(self) -> None:
        if self._cat and self._cat.stdin:
            self._cat.stdin.close()
            self._cat.kill()
            self._cat.wait()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        try:
            cat = children.start(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        except OSError:  # without it, every signal is passed on
            return None
        with contextlib.suppress(OSError):
            resource.prlimit(cat.pid, resource.RLIMIT_CORE, (0, 0))
        return cat
