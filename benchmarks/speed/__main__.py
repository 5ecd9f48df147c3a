"""Our engine beside its peers and the hardware's ceiling, in one run. See docs/performance.md.

python benchmarks/speed cpu --vllm OTHER_ENV/bin/python --llama-cpp LLAMA_CPP_SOURCE
python benchmarks/speed gpu
"""

import argparse
import tempfile
from pathlib import Path

import on_cpu
import on_gpu
from offline import SHAPES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    devices = parser.add_subparsers(required=True)
    cpu, gpu = devices.add_parser("cpu", help="real small models"), devices.add_parser("gpu", help="random weights")
    for each, main in (cpu, on_cpu.main), (gpu, on_gpu.main):
        each.set_defaults(main=main)
        each.add_argument("--server", action="append", default=[], metavar="NAME=COMMAND", help="with {model}, {port}")
        each.add_argument("--url", action="append", default=[], metavar="MODEL=URL", help="a server that runs already")
        each.add_argument("--runs", type=int, default=3, help="turns of each server")
    cpu.add_argument("--models", nargs="+", default=on_cpu.MODELS, metavar="HUB_ID", help="of Llama's architecture")
    cpu.add_argument("--vllm", "--peers", metavar="PYTHON", help="an interpreter with a CPU build of vLLM")
    cpu.add_argument("--vllm-compiled", nargs="+", default=[], metavar="DTYPE", help="also without --enforce-eager")
    cpu.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="its source, with the programs in build/bin")
    cpu.add_argument("--avx2", action="store_true", help="no wider instructions; give a llama.cpp that is built so")
    cpu.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="such as 'vLLM bfloat16'")
    gpu.add_argument("--shape", choices=SHAPES, default="8b", help="toy is for a simulated GPU")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        options.main(options, Path(folder))
