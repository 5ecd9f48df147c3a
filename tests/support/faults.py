"""Faults that are slipped into a server's processes from outside, as a careless import would."""

import os
import textwrap

ANY_RANK = ""


def at_startup(folder, code, only_in):
    """The environment that runs `code` first in each interpreter whose command line has `only_in`."""
    folder.mkdir()
    guard = f"import os, signal, sys, time\nif {only_in!r} in ' '.join(sys.orig_argv):\n"
    (folder / "sitecustomize.py").write_text(guard + textwrap.indent(textwrap.dedent(code), "    "))
    earlier = [os.environ["PYTHONPATH"]] if "SIMULATED_GPUS" in os.environ else []  # its hook then runs this one
    return {"PYTHONPATH": ":".join([*earlier, str(folder)])}


def on_entering(folder, stage, rank, statement):
    """The rank runs `statement` just after it has said that it is in `stage`."""
    code = f"""
        from stallwatch.watchdog.heartbeat import Stage
        enter = Stage.__enter__
        def enter_and_misbehave(self):
            enter(self)
            if self.name == {stage!r}:
                {statement}
            return self
        Stage.__enter__ = enter_and_misbehave
    """
    return at_startup(folder, code, f"--rank {rank}")


def distractable(folder, only_in):
    """SIGUSR1 makes the main thread sleep, and SIGUSR2 compute, for as long as `folder/distracted` exists."""
    code = f"""
        def wait_for_nothing(*_):
            while os.path.exists({str(folder / "distracted")!r}):
                time.sleep(2)
        def crunch_numbers(*_):
            while os.path.exists({str(folder / "distracted")!r}):
                sum(range(100_000))
        signal.signal(signal.SIGUSR1, wait_for_nothing)
        signal.signal(signal.SIGUSR2, crunch_numbers)
    """
    environment = at_startup(folder, code, only_in)
    (folder / "distracted").touch()
    return environment


def endless_compile(folder):
    """A g++ command that computes for ever."""
    (source := folder / "endless.cpp").write_text(
        "constexpr long spin() { long s = 0; for (long i = 0; i < 1L << 50; ++i) s ^= i; return s; }\n"
        "static_assert(spin() != 1);\n"
    )
    limits = ["-fconstexpr-loop-limit=2000000000", "-fconstexpr-ops-limit=9000000000000"]
    return ["g++", "-c", "-o", "/dev/null", *limits, str(source)]
