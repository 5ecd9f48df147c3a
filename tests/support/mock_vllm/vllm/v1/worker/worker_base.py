from vllm.v1.worker.gpu_worker import Worker


class WorkerWrapperBase:
    rpc_rank = 0

    def init_worker(self, all_kwargs):
        self.vllm_config = all_kwargs[0]["vllm_config"]
        self.worker = Worker(**all_kwargs[0])

    def init_device(self):
        self.worker.init_device()

    def execute_model(self, scheduler_output):
        self.worker.execute_model()
