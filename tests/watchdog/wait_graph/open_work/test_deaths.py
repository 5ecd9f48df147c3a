"""Real jobs that wait for a thread, a task or a process that has failed."""

import pytest

from support.jobs import run_diagnose
from support.marked_jobs import first_fix, wait_report

slow = pytest.mark.slow
DEATHS = {
    "a task": """
        async def score(items):
            raise KeyError(await items.get())  # here
        async def main():
            items = asyncio.Queue(1)
            scorer = asyncio.create_task(score(items))
            for item in range(9):
                await items.put(item)  # here
        asyncio.run(main())
    """,
    "a thread, which a loop polls for": """
        loaded = []
        def load():
            raise KeyError(7)  # here
        threading.Thread(target=load).start()
        while not loaded:  # here
            time.sleep(0.2)
    """,
    "a call in a pool": """
        results = queue.Queue()
        def produce():
            raise KeyError(7)  # here
        concurrent.futures.ThreadPoolExecutor().submit(produce)
        results.get()  # here
    """,
    "the main thread, which a monitor outlives": """
        def monitor():
            while not threading.Event().wait(0.5): pass
        threading.Thread(target=monitor).start()
        raise KeyError(7)  # here
    """,
    "a child": """
        engine = subprocess.Popen([sys.executable, "-c", "raise KeyError(7)"], stderr=subprocess.DEVNULL)
        while not os.path.exists("up"):  # here
            time.sleep(0.2)
    """,
}


@pytest.mark.parametrize("name", ["a task", *(pytest.param(name, marks=slow) for name in list(DEATHS)[1:])])
def test_what_died_ends_the_chain(start, name):
    report = wait_report(start(DEATHS[name]), "stalled", "background-failure", "of KeyError")
    assert first_fix(report).startswith("Fix or handle the KeyError in")


@slow
@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize(
    "engine",
    [
        "$PY -c 'raise MemoryError(\"no room for the weights\")'",
        "sh -c 'sleep 3; echo \"MemoryError: no room for the weights\" >&2; exit 1'",
    ],
    ids=["python", "another program"],
)
def test_an_entrypoint_that_polls_for_a_dead_engine_is_stalled(start, shell, engine):
    script = f"""
        {engine} >engine.log 2>&1 &
        wait_for_it() {{
          until [ -e up ]; do  # here
            sleep 1
          done
        }}
        wait_for_it
    """
    report = start(script, "--stall-after", 4, shell=shell).wait_verdict("stalled")
    assert "entry.sh:4)" in report["summary"] and "of MemoryError" in report["summary"]


NO_CRASHES = {
    "a child that was ended on purpose": """
        child = subprocess.Popen(["sleep", "1000"])
        child.kill()
        while not os.path.exists("up"):  # here
            time.sleep(0.2)
    """,
    "a failed step that was handled": """
        subprocess.run([sys.executable, "-c", "raise KeyError"])
        while not os.path.exists("up"):  # here
            time.sleep(0.2)
    """,
}


@slow
@pytest.mark.parametrize("name", NO_CRASHES)
def test_a_death_that_the_job_knows_of_proves_nothing(start, name):
    job = start(NO_CRASHES[name])
    wait_report(job, "unknown", "thread-blocked")
    _, attached, _ = run_diagnose(job.folder, "--pid", job.process.pid, "--duration", 2)
    assert attached["verdict"] == "unknown"
