"""The C kernels compile without warnings, refuse arguments that don't fit their structs, and pass the sanitisers."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stallwatch.engine.kernels.cpu import build, fused
from stallwatch.engine.kernels.cpu.launch import launch
from stallwatch.engine.kernels.cpu.linear import PackedLinear
from stallwatch.engine.kernels.cpu.signature import ArgumentError, Signature
from support.marks import slow

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="no GCC")
TESTS = Path(__file__).parents[1]
WARNINGS = "-Wall -Wextra -Wshadow -Wundef -Wcast-qual -Wstrict-prototypes -Wpointer-arith -Werror"
WRITES_PAST_THE_CACHE = """
cache = torch.zeros(1, 16, 1, 8)
fused.rotate_and_store(torch.ones(1, 3, 8), None, torch.tensor([16]), cache, cache)
"""
READS_MISALIGNED_FLOATS = """
weight = torch.frombuffer(bytearray(33), dtype=torch.float32, offset=1)
fused.add_and_norm(torch.ones(1, 8), None, weight, 0.1)
"""


@pytest.mark.parametrize("processor", ["native", slow("x86-64"), slow("haswell"), slow("cooperlake")])
@pytest.mark.slow
def test_the_kernels_compile_without_warnings(monkeypatch, processor):
    if processor != "native" and platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86")
    monkeypatch.setenv("CC", f"gcc -march={processor} {WARNINGS}")
    assert build._compile()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("processor", ["haswell", "znver2", "cooperlake"])
def test_no_loop_of_products_spills_a_sum(processor):
    """One spilled sum slows a prefill by an eighth."""
    source = Path(build.__file__).with_name("matmul.c")
    flags = *build._FLAGS, f"-march={processor}", f"-DHOST_HAS_AVX512={int(processor == 'cooperlake')}"
    code = subprocess.check_output(["gcc", *flags, "-S", "-o-", source], text=True)
    loops = re.findall(r"(?m)^(?=(\.L\d+):\n((?:(?!\tj|\tret).*\n)*)\tj\w+\t\1$)", code)
    products = [body for _, body in loops if len(re.findall("vfmadd|vdpbf16ps", body)) >= 16]
    assert len(products) > 10
    assert not [body for body in products if re.search(r"mm\d+, -?\d*\(%r[sb]p\)", body)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: torch.ones(2, 8, dtype=torch.float64)}, "torch.float32 for `x`, and got torch.float64"),
        ({0: torch.ones(8, 2).T}, "a contiguous tensor on the CPU as argument 1"),
        ({0: torch.ones(2, 8, device="meta")}, "a contiguous tensor on the CPU as argument 1"),
        ({1: torch.ones(16)}, r"\[tokens, width\], here \[2, 8\] for `delta`, and got \[16\]"),
        ({2: torch.ones(7)}, r"\[width\], here \[8\] for `weight`, and got \[7\]"),
        ({2: None}, "a tensor for `weight`"),
        ({2: 4096}, "a tensor for `weight`"),
        ({4: 8, 5: 2}, r"here \[8, 2\] for `x`"),
        ({4: 2.5}, "an integer for `tokens`"),
        ({6: None}, "a number for `eps`"),
        ({7: 0}, "takes 7 arguments, and got 8"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_before_it_runs(change, message):
    result = torch.zeros(2, 8)
    good = dict(enumerate([torch.ones(2, 8), None, torch.ones(8), result, 2, 8, 0.0]))
    launch("add_and_norm", *good.values())
    assert result.eq(1).all()
    result.zero_()
    with pytest.raises(ArgumentError, match=message):
        launch("add_and_norm", *(good | change).values())
    assert not result.any()


def test_an_integer_for_a_double_is_converted():
    result = torch.zeros(1, 8)
    launch("add_and_norm", torch.ones(1, 8), None, torch.ones(8), result, 1, 8, 3)
    assert result.eq(0.5).all()


def test_untyped_memory_is_measured_in_bytes():
    keys = torch.zeros(1, 16, 1, 8)
    with pytest.raises(ArgumentError, match="`values`"):
        fused.rotate_and_store(torch.ones(1, 3, 8), None, torch.tensor([0]), keys, keys.bfloat16())


def test_inputs_wider_than_the_weights_are_refused():
    with pytest.raises(ArgumentError, match="`x`"):
        PackedLinear(torch.ones(4, 8), None, torch.float32)(torch.ones(1, 16))


@pytest.mark.parametrize(
    ("field", "message"),
    [("int count;", "8 bytes"), ("float *x;", "its shape"), ("int64_t sizes[2];", "a number or a pointer")],
)
def test_a_struct_that_python_could_not_pack_is_refused(field, message):
    with pytest.raises(ArgumentError, match=message):
        Signature("f", f"struct f_args {{\n    {field}\n}};\nvoid f(const struct f_args *a, struct worker *w);", {})


@pytest.fixture(scope="module")
def run_sanitised(tmp_path_factory):
    """Runs Python with the sanitisers' libraries, which have to be loaded first."""
    # Without libstdc++ at the start, AddressSanitizer can't pass on torch's exceptions.
    names = "libasan.so", "libubsan.so", "libstdc++.so"
    libraries = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names]
    environment = os.environ | {
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
        "CC": "gcc",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("sanitised")),
    }

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=TESTS, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "finding"),
    [(WRITES_PAST_THE_CACHE, "heap-buffer-overflow"), (READS_MISALIGNED_FLOATS, "misaligned address")],
    ids=["address", "undefined"],
)
def test_the_sanitisers_catch_a_fault(run_sanitised, code, finding):
    child = run_sanitised(
        "-c", f"import support.sanitised, torch\nfrom stallwatch.engine.kernels.cpu import fused{code}"
    )
    assert child.returncode and finding in child.stderr, child.stderr


@pytest.mark.slow
def test_the_kernels_tests_pass_under_the_sanitisers(run_sanitised):
    files = [f"engine/test_{name}.py" for name in ("cpu_kernels", "products", "delta_net", "low_rank", "sampling")]
    # pytest would lose a sanitiser's report if it captured file descriptors.
    options = ["-p", "support.sanitised", "-x", "--capture=sys", "-m", "not gpu", "-k", "not has_its_instructions"]
    child = run_sanitised("-m", "pytest", *options, *files)
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[:6000]
