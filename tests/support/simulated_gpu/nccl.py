"""gloo in the place of NCCL. Unlike NCCL, it keeps the host in a collective until its peers have joined."""

import functools
import inspect

import torch.distributed as dist

from support.simulated_gpu.graphs import enqueue
from support.simulated_gpu.runtime import device_of, on_the_host, tensors_in

_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast")


class Nccl:
    def __init__(self, runtime):
        self._runtime = runtime
        self._cards_by_group = {}

    def replacements(self):
        """For names in `torch.distributed`."""
        creators = {name: self._creator(getattr(dist, name)) for name in ("init_process_group", "new_group")}
        return creators | {name: self._collective(getattr(dist, name)) for name in _COLLECTIVES}

    def _creator(self, create):
        code = inspect.unwrap(create).__code__

        def create_group(*args, device_id=None, **kwargs):
            if "nccl" not in (*args, kwargs.get("backend")):
                return create(*args, **kwargs)
            kwargs["backend"], card, host = "gloo", self._runtime.card, self._runtime.host
            with on_the_host():
                group = create(*(each for each in args if each != "nccl"), **kwargs)
                indices = [None] * dist.get_world_size(group)
                dist.all_gather_object(indices, host.cards.index(card), group)
            cards = self._cards_by_group[group] = [host.cards[index] for index in indices]
            for flag in filter(None, (each.hang_flag("nccl_init") for each in cards)):
                self._runtime.wait_out(flag, code)
            return group

        return create_group

    def _collective(self, collective):
        def run(*args, group=None, **kwargs):
            if group not in self._cards_by_group:
                return collective(*args, group=group, **kwargs)
            with on_the_host():
                if any(device_of(tensor) is None for tensor in tensors_in(args, kwargs)):
                    raise RuntimeError("No backend type associated with device type cpu")
            work = functools.partial(collective, group=group)
            return enqueue(collective.__name__, work, args, kwargs, self._cards_by_group[group])

        return run
