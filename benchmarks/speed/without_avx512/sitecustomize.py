"""On vLLM's PYTHONPATH under --avx2. It picks its kernels by what torch reports, and has no setting for that."""

import torch

_allowed = {
    name: value and not name.startswith(("avx512", "avx10", "avx_", "amx"))
    for name, value in torch.cpu.get_capabilities().items()
}
torch.cpu.get_capabilities = lambda: _allowed
