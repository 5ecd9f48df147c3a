"""vLLM's process tree, and some of its functions under their real names, with nothing but the standard library.

Files in the job's folder steer it: `hang-STEP-RANK` holds that rank in a step of its start, or in `execute`.
`benchmarks/drill --vllm` runs the real one.
"""

import time
from pathlib import Path


def hold(name):
    while Path(name).exists():
        time.sleep(100_000 if Path("for-ever").exists() else 0.05)
