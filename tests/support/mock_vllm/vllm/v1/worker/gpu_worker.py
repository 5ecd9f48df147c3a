import os

from vllm import hold
from vllm.compilation.monitor import monitor_torch_compile
from vllm.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader


class Worker:
    def __init__(self, rank, vllm_config):
        self.rank, self.dp = rank, vllm_config.parallel_config.data_parallel_index

    def init_device(self):
        init_distributed_environment(self.dp)
        initialize_model_parallel(self.dp)

    def load_model(self):
        assert [name for name, _ in DefaultModelLoader().get_all_weights()] == ["a", "b", "c"]
        hold(f"hang-weight_load-{self.dp}")

    def determine_available_memory(self):
        with monitor_torch_compile() as value:
            hold(f"hang-compile-{self.dp}")
            raise KeyError(value)
        hold(f"hang-kv_cache-{self.dp}")

    def initialize_from_config(self):
        pass

    def compile_or_warm_up_model(self):
        hold(f"hang-warmup-{self.dp}")

    def execute_model(self):
        hold(f"hang-execute-{self.dp}")


if "LOAD_MODEL_HAS_MOVED" in os.environ:  # to a base class
    Worker = type("Worker", (Worker,), {name: each for name, each in vars(Worker).items() if name != "load_model"})
