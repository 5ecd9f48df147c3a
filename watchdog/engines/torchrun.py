"""torchrun, whose ranks are known by their environment."""

from stallwatch.watchdog.engines.profile import EngineProfile, Wait, anywhere

PROFILE = EngineProfile(
    name="torchrun",
    wait_frames={Wait.CHILD: [anywhere("/torch/distributed/elastic/agent/", "_invoke_run")]},
)
