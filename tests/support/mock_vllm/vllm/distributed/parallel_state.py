from vllm import hold


def init_distributed_environment(rank):
    hold(f"hang-rendezvous-{rank}")


def initialize_model_parallel(rank):
    hold(f"hang-comm_init-{rank}")


class GroupCoordinator:
    def __init__(self):
        pass
