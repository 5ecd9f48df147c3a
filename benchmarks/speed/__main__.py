"""Our engine beside its peers and the hardware's ceiling, in one run. See docs/performance.md.

python benchmarks/speed real --llama-cpp LLAMA_CPP_SOURCE --ik-llama-server PROGRAM
python benchmarks/speed cpu --vllm OTHER_ENV/bin/python --llama-cpp LLAMA_CPP_SOURCE
python benchmarks/speed launch --llama-cpp LLAMA_CPP_SOURCE
python benchmarks/speed cliffs
python benchmarks/speed lora
python benchmarks/speed gpu
"""

import argparse
import tempfile
from pathlib import Path

import cliffs
import launch
import lora
import on_cpu
import on_gpu
import real_work
from interfaces import INTERFACES
from offline import SHAPES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    modules = {"real": real_work, "cpu": on_cpu, "launch": launch, "cliffs": cliffs, "lora": lora, "gpu": on_gpu}
    parsers = {
        name: commands.add_parser(name, help=module.__doc__.partition(".")[0]) for name, module in modules.items()
    }
    for name, each in parsers.items():
        each.set_defaults(main=modules[name].main)
        each.add_argument("--runs", type=int, default=3, help="turns of each server")
    real, cpu, starts, features, adapters, gpu = parsers.values()
    for each in real, cpu, starts, gpu:
        each.add_argument("--server", action="append", default=[], metavar="NAME=COMMAND", help="with {model}, {port}")
    for each in cpu, gpu:
        each.add_argument("--url", action="append", default=[], metavar="MODEL=URL", help="a server that runs already")
    for each in real, cpu, starts:
        each.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="its source, with the programs in build/bin")
        each.add_argument("--ik-llama-server", type=Path, metavar="PROGRAM", help="built; --llama-cpp converts for it")
        each.add_argument("--vllm", "--peers", metavar="PYTHON", help="with a CPU build of vLLM; it also converts")
    for each in real, cpu:
        each.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="such as 'vLLM bfloat16'")
    for each in real, starts:
        each.add_argument("--model", default=real_work.MODEL, metavar="HUB_ID", help="one that takes ChatML")
        each.add_argument("--precisions", nargs="+", default=["bf16"], metavar="TYPE", help="of the peers' GGUF files")
    real.add_argument("--draft", default=real_work.DRAFT, metavar="HUB_ID")
    real.add_argument("--seed", type=int, default=0, help="picks the texts")
    cpu.add_argument("--models", nargs="+", default=on_cpu.MODELS, metavar="HUB_ID", help="of Llama's architecture")
    cpu.add_argument("--vllm-compiled", nargs="+", default=[], metavar="DTYPE", help="also without --enforce-eager")
    cpu.add_argument("--avx2", action="store_true", help="no wider instructions; give a llama.cpp that is built so")
    features.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows that have one of these")
    for each in features, adapters:
        each.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    adapters.add_argument("--model", default=cliffs.SMALL, metavar="HUB_ID", help="a Llama")
    adapters.add_argument("--rank", type=int, default=16)
    adapters.add_argument("--quantization")
    adapters.add_argument("--cpu-time", action="store_true", help="for a busy host; set OMP_NUM_THREADS=1 too")
    gpu.add_argument("--shape", choices=SHAPES, default="8b", help="toy is for a simulated GPU")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        options.main(options, Path(folder))
