"""`diagnose --log` on what people really paste."""

import gzip
import json
import textwrap
import zipfile

import pytest

from stallwatch.watchdog.collect.logs import evidence_from_logs
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from support.evidence import from_log
from support.jobs import gist, run_diagnose

START = [
    "INFO 01-02 23:59:50 [api_server.py:9] vLLM API server version 0.11.0",
    "(Worker pid=51) INFO 01-02 23:59:58 [parallel_state.py:9] world_size=2 rank=1 distributed_init_method=tcp://x",
    "(Worker_TP0 pid=50) INFO 01-03 00:00:01 [gpu_model_runner.py:9] Starting to load model /models/big...",
    "(Worker_TP1 pid=51) INFO 01-03 00:00:02 [gpu_model_runner.py:9] Starting to load model /models/big...",
    "(Worker_TP0 pid=50) INFO 01-03 00:00:09 [default_loader.py:9] Loading weights took 7.0 seconds",
]
FAULT = [
    "(Worker_TP1 pid=51) ERROR 01-03 00:00:10 [executor.py:9] Traceback (most recent call last):",
    "(Worker_TP1 pid=51) ERROR 01-03 00:00:10 [executor.py:9] ValueError: Free memory on device cuda:1 (9.1/79.2 GiB) "
    "on startup is less than desired GPU memory utilization (0.9, 71.2 GiB).",
    "RuntimeError: Engine core initialization failed. See root cause above.",
]
READY = ["INFO:     Application startup complete."]
NOISE = ["(Worker_TP0 pid=50) DEBUG 01-03 00:00:11 [cache.py:9] entry 7 of the table was refreshed"]
LOG = "\n".join(START + FAULT) + "\n"


def each_line(change):
    return "\n".join(map(change, LOG.splitlines())).encode()


FORMS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "cr": LOG.replace("\n", "\r").encode(),
    "utf-16": LOG.encode("utf-16"),
    "utf-16 without a mark": LOG.encode("utf-16-be"),
    "gzip": gzip.compress(LOG[:300].encode()) + gzip.compress(LOG[300:].encode()),
    "gzip cut short": gzip.compress(LOG.encode())[:-8],
    "no-break spaces": LOG.replace(" ", "\N{NBSP}").encode(),
    "a hole": bytes(5000) + LOG.encode(),
    "compose": each_line(lambda line: f"llm-1  | 2026-01-03T00:00:10.123456Z {line}"),
    "kubectl": each_line(lambda line: f"[pod/big-0/vllm] {line}"),
    "slurm": each_line(lambda line: f"0: {line}"),
    "journald": each_line(lambda line: f"Jan 03 00:00:10 gpu1 vllm[9]: {line}"),
    "colours": each_line(lambda line: line.replace("(W", "\x1b[1;36m(W").replace(") ", ")\x1b[0;0m ", 1)),
    "pasted colours": each_line(lambda line: line.replace("(W", "ESC[36m(W").replace("desired", "^[[0mdesired")),
    "json": each_line(lambda line: json.dumps({"log": f"\x1b[0m{line}\n", "stream": "stdout"})),
    "wrapped at words": each_line(lambda line: textwrap.fill(line, 64, break_on_hyphens=False)),
    "wrapped anywhere": each_line(lambda line: "\n".join(line[at : at + 61] for at in range(0, len(line), 61))),
    "prose": f"It hangs, I think. Is it CUDA?\n```\n{LOG}```\nI tried NCCL_P2P_DISABLE=1.\n".encode(),
    "buried": "\n".join(NOISE * 20_000 + START + FAULT + NOISE * 20_000).encode(),
    "in a huge line": LOG.replace("Free memory on", "x " * 300_000 + "on").replace("GiB).", "y " * 300_000).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_verdict_does_not_depend_on_how_the_log_was_saved(form):
    report = diagnose(from_log(FORMS[form]))
    assert (report.verdict, report.findings[0].cause) == ("crashed", "gpu-memory-held")
    assert [culprit.rank for culprit in report.culprits] == [1]


def test_each_process_has_its_stage_and_the_timeline_crosses_midnight():
    report = diagnose(from_log("\n".join(START)))
    assert {each.rank: (each.pid, each.stage) for each in report.processes} == {
        0: (50, "kv_cache"),
        1: (51, "weight_load"),
    }
    assert [(span.stage, span.start_s, span.end_s) for span in report.timeline if span.rank == 1] == [
        ("rendezvous", 8, 12),
        ("weight_load", 12, None),
    ]
    assert (report.verdict, "--pid" in report.next_step) == ("unknown", True)


@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        (START + FAULT + START + READY, "ready"),
        (START + READY + START + FAULT, "crashed"),
        (START + READY + START, "unknown"),
    ],
)
def test_a_fault_before_a_successful_start_is_history_and_so_is_a_success(lines, verdict):
    assert diagnose(from_log("\n".join(lines))).verdict == verdict


def test_a_waiting_line_is_never_the_cause():
    waiting = (
        "INFO 01-02 03:04:05 [shm_broadcast.py:9] No available shared memory broadcast block found in 60 seconds.\n"
    )
    report = diagnose(from_log(waiting * 30))
    assert (report.verdict, report.findings) == ("unknown", [])


def test_a_worker_that_was_only_cleaned_up_is_no_culprit():
    report = diagnose(from_log("ERROR 01-02 03:04:05 utils.py:9] Worker VllmWorkerProcess pid 7 died, exit code: -15"))
    assert (report.verdict, report.findings[0].confidence, report.culprits) == ("crashed", "possible", [])


@pytest.mark.parametrize(
    "ending", [" reqs", " reqs,\nWaiting: 0 reqs, GPU KV cache usage: 1.0%"], ids=["cut", "wrapped"]
)
def test_a_statistics_line_counts_once_whether_cut_short_or_wrapped(ending):
    line = f"INFO: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 2{ending}\n"
    found = [diagnose(from_log(line * count)).findings[0] for count in (1, 2)]
    assert [(each.cause, each.confidence) for each in found] == [
        ("engine-step-stall", c) for c in ("possible", "likely")
    ]


def test_prompts_are_neither_kept_nor_believed():
    line = "INFO 01-02 03:04:05 logger.py:9] Received request 1: prompt: 'why CUDA out of memory?', params: x"
    evidence = from_log("\n".join([*READY, line]))
    assert "why" not in repr(evidence) and diagnose(evidence).verdict == "ready"


def test_py_spy_text_names_the_rank_that_differs():
    dump = """\
        Process 50: VLLM::Worker_TP0
        Thread 50 (active): "MainThread"
            all_reduce (torch/distributed/distributed_c10d.py:3068)
        Process 51: VLLM::Worker_TP1
        Thread 52 (idle): "Thread-1"
            wait (threading.py:327)
        Thread 51 (idle): "MainThread"
            fetch_adapter (plugin/lora.py:12)
    """
    report = diagnose(from_log(textwrap.dedent(dump)))
    assert (report.findings[0].cause, report.findings[0].confidence) == ("rank-stuck-elsewhere", "likely")
    assert [(each.rank, each.pid) for each in report.culprits] == [(1, 51)] and "fetch_adapter" in report.summary


def test_a_call_trace_shows_the_calls_that_never_returned():
    trace = [
        "2026-01-02 03:04:05.1 Call to load in /lib/torch/utils/cpp_extension.py:9 from main in /srv/a.py:1",
        "2026-01-02 03:04:05.2 Call to exists in /lib/genericpath.py:9 from load in /srv/a.py:1",
        "2026-01-02 03:04:05.3 Return from exists in /lib/genericpath.py:9 to load in /srv/a.py:1",
        "2026-01-02 03:04:05.4 Call to wait in /lib/torch/utils/file_baton.py:9 from load in /srv/a.py:1",
    ]
    evidence = evidence_from_logs({"VLLM_TRACE_FUNCTION_for_process_77_thread_1.log": trace})
    assert [frame.function for frame in evidence.processes[0].main_frames] == ["wait", "load"]
    assert (diagnose(evidence).findings[0].cause, diagnose(evidence).culprits[0].pid) == ("jit-lock-stale", 77)


def test_collect_env_and_a_topology_table_add_facts():
    pasted = "PyTorch version: 2.9.0+cu128\nNvidia driver version: 570.86\n"
    pasted += "\tGPU0\tGPU1\nGPU0\t X \tSYS\t0-31\nGPU1\tSYS\t X \t32-63\n"
    evidence = from_log(pasted + "INFO 01-02 03:04:05 [pynccl.py:9] vLLM is using nccl==2.27.3")
    assert evidence.host.versions == {"torch": "2.9.0+cu128", "driver": "570.86", "nccl": "2.27.3"}
    assert "PCIe alone: SYS" in diagnose(evidence).findings[0].evidence[-1]


def test_several_files_and_stdin_make_one_verdict_and_a_clean_bundle(tmp_path):
    counts = (
        "[rank{}]:[E102 03:04:05.1 ProcessGroupNCCL.cpp:9] Last enqueued NCCL work: {}, last completed NCCL work: 4."
    )
    (tmp_path / "a.log").write_text("args: --api-key sk4Example9Key\n" + counts.format(0, 5))
    (tmp_path / "silent.log").touch()
    arguments = ("--log", tmp_path / "a.log", tmp_path / "silent.log", "--log", "-")
    status, report, said = run_diagnose(tmp_path, *arguments, input=counts.format(1, 4).encode())
    assert (status, gist(report)) == (1, ("stalled", "rank-stuck-elsewhere", [1]))
    assert "STALLED" in said and "silent.log is empty" in said and str(tmp_path / "bundle.zip") in said
    bundle = zipfile.ZipFile(tmp_path / "bundle.zip")
    assert not any(b"sk4Example9Key" in bundle.read(name) for name in bundle.namelist())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (bytes(range(256)) * 50, "is binary"),
        (b"PK\x03\x04rest", "use --bundle"),
        (b"\x1f\x8b\x08\x00" + b"\xff" * 50, "damaged gzip"),
        (None, "Can't read"),
    ],
    ids=["empty", "blank", "binary", "zip", "gzip", "absent"],
)
def test_what_is_no_log_gets_a_clear_error(tmp_path, content, message):
    if content is not None:
        (tmp_path / "job.log").write_bytes(content)
    status, report, said = run_diagnose(tmp_path, "--log", tmp_path / "job.log")
    assert (status, report, message in said) == (2, None, True)


def test_the_bundle_never_replaces_the_log(tmp_path):
    (tmp_path / "bundle.zip").write_text(LOG)
    status, _, said = run_diagnose(tmp_path, "--log", tmp_path / "bundle.zip")
    assert (status, "would replace" in said, (tmp_path / "bundle.zip").read_text()) == (2, True, LOG)


@pytest.mark.parametrize(
    ("words", "length"),
    [
        ("(4096) is larger than the maximum number of tokens that can be stored in KV cache (3664).", "3664"),
        ("larger than the available KV cache memory (1 GiB), so the estimated maximum model length is 912.", "912"),
        ("Too little memory for the KV cache: 0.94 MiB is there. Use --max-model-len 16, or raise it.", "16"),
        ("No available memory for the cache blocks.", "8192"),
    ],
)
def test_the_shorter_context_is_one_that_the_engine_says_will_fit(words, length):
    (finding, *_) = diagnose(from_log("\n".join([*START, f"ValueError: {words}"]))).findings
    assert (finding.cause, finding.fixes[0].args) == ("kv-cache-too-small", ["--max-model-len", length])
