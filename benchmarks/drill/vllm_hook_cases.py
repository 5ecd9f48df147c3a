"""Real vLLM with its logs and metrics off, so that only our hooks know its stages: rank 1 hangs in each of them."""

from __future__ import annotations

import json
import time
from functools import partial
from pathlib import Path

import vllm_cases
from case import Answer, Case, Cases, Missed
from healthy_cases import serves_calmly
from model_cases import model_folder
from rig import Rig
from vllm_cases import GPT2, WATCH

from support.jobs import run_diagnose
from support.server import Server

CASES = Cases("hooks")
_RUNNER = "vllm.v1.worker.cpu_model_runner:CPUModelRunner"
# None of these functions is hooked.
_HANG_IN = {
    "import": "",
    "rendezvous": "torch.distributed.init_process_group",
    "comm_init": "torch.distributed.new_group",
    "weight_load": "vllm.model_executor.model_loader.base_loader.process_weights_after_loading",
    "kv_cache": "vllm.v1.worker.gpu_worker.ensure_kv_transfer_initialized",
    "compile": "vllm.compilation.backends.split_graph",
    "warmup": "vllm.v1.worker.cpu_worker.set_random_seed",
    "serving": "vllm.v1.worker.gpu_worker:Worker.execute_model",
}
_LAYOUTS = {"tp": ("-tp", 2), "pp": ("-pp", 2), "dp": ("-dp", 2)}
_OFFLINE = """
import json, sys, vllm
if __name__ == "__main__":
    llm = vllm.LLM(sys.argv[1], dtype="float32", max_model_len=1024, enforce_eager=True, **json.loads(sys.argv[2]))
    llm.generate(["Once"] * 4, vllm.SamplingParams(max_tokens=200, ignore_eos=True), use_tqdm=False)
"""


def _environment(rig: Rig, stage: str | None) -> dict[str, str]:
    trigger = rig.folder / "hang" if stage in ("warmup", "serving") else rig.folder
    return {
        "VLLM_CONFIGURE_LOGGING": "0",
        "TQDM_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).with_name("vllm_faults")),
        "HANG_IN": _HANG_IN.get(stage, ""),
        "HANG_IF": str(trigger),
        "STRUCK": str(rig.folder / "struck"),
    }


def _serve(rig: Rig, layout: str, stage: str | None = None, *flags: str, watching: tuple[str, ...] = ()) -> Server:
    flags += (
        "--uvicorn-log-level",
        "critical",
        *_LAYOUTS[layout],
        *["--worker-cls", "faulty_worker.Worker"] * bool(stage),
    )
    job = vllm_cases.start(rig, model_folder(GPT2), *flags, env=_environment(rig, stage), watching=watching)
    rig.afterwards = lambda: job.report()["summary"].partition("\n")[2].partition("\n")[0][:100]
    return job


def _hangs(layout: str, stage: str, rig: Rig) -> None:
    job = _serve(rig, layout, stage, "--disable-log-stats", *["--enforce-eager"] * (stage != "compile"))
    if stage == "warmup":  # the same function seeds the device too
        job.wait_until(lambda status: any(each["stage"] == "weight_load" for each in status["processes"]))
        (rig.folder / "hang").touch()
    if stage == "serving":
        _hang_under_traffic(rig)
    job.wait_for(rig.struck_at)


def _hang_under_traffic(rig: Rig) -> None:
    """Requests keep coming, so with two replicas the other one keeps working."""
    rig.job.wait_ready()
    rig.ask(2)
    (rig.folder / "hang").touch()
    rig.keep_asking()
    rig.job.wait_for(rig.struck_at)


def _is_healthy(layout: str, flags: tuple[str, ...], rig: Rig) -> str:
    job = _serve(rig, layout, None, "--disable-log-stats", *flags).wait_ready()
    rig.ask(200)
    rig.rest()
    job.outlast(30)
    if missing := job.report()["missing_hooks"]:
        raise Missed(f"hooks are missing: {missing}")
    stages = dict.fromkeys(each["stage"] for each in job.report()["timeline"] if each["rank"] == 1)
    return f"{serves_calmly(rig)}; rank 1: {', '.join(stages)}"


def _offline(rig: Rig, stage: str | None) -> Server:
    (script := rig.folder / "offline.py").write_text(_OFFLINE)
    (rig.folder / "hang").touch()
    options = {"tensor_parallel_size": 2, **({"worker_cls": "faulty_worker.Worker"} if stage else {})}
    command = [vllm_cases.python, script, model_folder(GPT2), json.dumps(options)]
    return rig.command(command, env=vllm_cases.QUIET | _environment(rig, stage))


def _offline_hangs(stage: str, rig: Rig) -> None:
    _offline(rig, stage).wait_for(rig.struck_at)


def _answer(stage: str) -> Answer:
    return Answer(None, (stage,), 1)


_FAULTS = [("tp", stage) for stage in _HANG_IN]
_FAULTS += [(layout, stage) for layout in ("pp", "dp") for stage in ("weight_load", "serving")]
CASES += [Case("hooks", f"{a}_{b}", "watch", partial(_hangs, a, b), _answer(b)) for a, b in _FAULTS]
CASES += [
    Case("hooks", f"offline_{e}", "watch", partial(_offline_hangs, e), _answer(e)) for e in ("kv_cache", "serving")
]
CASES += [Case("hooks", f"healthy_{e}", "watch", partial(_is_healthy, e, ("--enforce-eager",))) for e in _LAYOUTS]
CASES.append(Case("hooks", "healthy_compiled", "watch", partial(_is_healthy, "tp", ())))


@CASES.add(ways=WATCH)
def healthy_offline(rig: Rig) -> str:
    job = _offline(rig, None)
    if job.process.wait(900) or job.bundles():
        raise Missed(f"status {job.process.returncode}, and {len(job.bundles())} bundles")
    return "it ran to its end"


@CASES.add(_answer("serving"), WATCH)
def dp_by_metrics_alone(rig: Rig) -> None:
    """Without hooks. `diagnose` is asked too, which has nothing but the metrics' labels either."""
    job = _serve(rig, "dp", "serving", "--enforce-eager", watching=("--no-prepare",))
    _hang_under_traffic(rig)

    def ask_diagnose() -> str:
        began = time.monotonic()
        report = run_diagnose(rig.folder, "--pid", job.process.pid)[1]
        ranks = [each["rank"] for each in report["culprits"]]
        if (report["verdict"], ranks) != ("stalled", [1]):
            raise Missed(f"diagnose says {report['verdict']}, ranks {ranks}")
        return f"diagnose names rank 1 in {time.monotonic() - began:.0f} s"

    rig.afterwards = ask_diagnose
