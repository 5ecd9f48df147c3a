"""A hook changes no result, raises nothing of its own, and keeps nothing alive."""

import weakref
from types import SimpleNamespace

import pytest

from stallwatch.watchdog.engine_hooks import reporter, sglang, vllm, wrappers


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    monkeypatch.setattr(reporter, "state", reporter.State())
    monkeypatch.setattr(reporter, "_missing", {})
    monkeypatch.setattr(reporter.heartbeat, "_sender", reporter.heartbeat._Sender())


FOR_GENERATORS = (wrappers.counts_weights, wrappers.manages_stage)
PLAIN = [each for each in (*vllm.HOOKS, *sglang.HOOKS) if each.wrap not in FOR_GENERATORS]


def test_results_and_errors_pass_through_though_every_object_of_the_engine_has_changed():
    def fails(*_, **__):
        raise LookupError("the engine's own")

    for hook in PLAIN:
        assert hook.wrap(lambda a, b: a + b, hook.stage)(1, b=2) == 3
        with pytest.raises(LookupError, match="the engine's own"):
            hook.wrap(fails, hook.stage)(1, b=2)
        assert not (reporter.state.is_in_step or reporter.state.is_in_control_call)
    assert reporter._missing.keys() == {"import", "serving"}


class Tensor:
    nbytes = 8


def test_a_weight_is_freed_before_the_next_is_read():
    def weights():
        yield "a", Tensor()
        assert seen() is None
        yield "b", "no tensor"

    items = wrappers.counts_weights(weights, "weight_load")()
    seen = weakref.ref(next(items)[1])
    assert list(items) == [("b", "no tensor")]


def test_a_deleted_engine_is_freed_and_is_no_replica():
    reporter.report_replica(core := Tensor(), lambda *_: {"is_due": True})
    assert reporter._read()["replica"]["is_due"]
    del core
    assert reporter._read()["replica"] is None


def test_steps_without_tokens_are_no_progress():
    step = next(each for each in vllm.HOOKS if each.path[-1] == "execute_model").wrap(lambda *_: None, "serving")
    for count in (0, 5, 0):
        step(None, SimpleNamespace(total_num_scheduled_tokens=count))
    assert reporter.state.num_steps == 1
