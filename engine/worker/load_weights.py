"""Opens a model's weights for one rank, in the form that its device wants."""

from __future__ import annotations

from collections.abc import Callable

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.loading.checkpoint import TensorLocation
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.model_config.quantization import rounding_for
from stallwatch.engine.model_config.slices import WeightTable
from stallwatch.engine.model_config.spec import ModelSpec
from stallwatch.engine.models.lora import Lora
from stallwatch.engine.models.weights import Weights
from stallwatch.engine.worker.device_config import DeviceConfig


def open_weights(
    config: EngineConfig,
    spec: ModelSpec,
    table: WeightTable,
    files: dict[str, TensorLocation] | None,
    device_config: DeviceConfig,
    on_tensor: Callable[[], None],
    lora: Lora | None = None,
) -> Weights:
    """The files stay mapped for as long as the result is kept."""
    rounding = rounding_for(config.quantization, spec.quantization, has_weights=files is not None)
    reader = WeightReader(
        table, files, device_config.dtype, device_config.device, on_tensor, rounding, device_config.multiplies_fp8
    )
    return Weights(
        reader,
        device_config.make_linear,
        device_config.kernels,
        device_config.packed_dtype,
        device_config.make_head,
        lora,
    )
