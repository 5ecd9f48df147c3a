"""A model that runs through transformers, loaded in this process as a rank loads it."""

import multiprocessing

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.model_config.parsing import choose_spec
from stallwatch.engine.worker import messages
from stallwatch.engine.worker.device_config import configure_device
from stallwatch.engine.worker.device_selection import capabilities_of, select_device
from stallwatch.engine.worker.load_transformers import load_with_transformers


def load_through_transformers(folder, **options):
    config = EngineConfig(str(folder), **{"model_impl": "transformers", "device": "cpu", "max_num_seqs": 8, **options})
    spec = choose_spec(read_json(folder / "config.json"), folder, config)
    rank, api_server = map(messages.Channel, multiprocessing.Pipe())
    api_server.send(messages.Load(None))
    device, num_sharing = select_device(config, 0)
    device_config = configure_device(config, spec, device, num_sharing, capabilities_of(device))
    with load_with_transformers(config, spec, device_config, rank) as model:
        if runner := model.paged_runner:
            runner.cache.allocate(messages.CacheSize(64, 64, config.max_num_seqs))
            if device_config.records_graphs and not device_config.on_gpu:
                runner.use_cpu_graphs()
        return model
