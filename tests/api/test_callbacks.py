"""Callbacks: what they are given, and the runs that they stop."""

from multiprocessing.connection import Client

import pytest

import instep
from instep.api.callbacks import Callbacks, relayed
from tests.agreement import assert_same_run
from tests.api.toys import Points, column, fit, steady
from tests.tiny import conversations, pairs, read_metrics

SETTINGS = {"data": conversations(16), "eval_share": 0.25, "batch_size": 4, "steps": 5, "eval_every": 2, "lr": 0.01}
SETTINGS |= {"precision": "fp32", "progress": False}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, tiny):
    """A run that nothing stops, and what its callbacks were given."""
    logged, evaluated = [], []
    out = tmp_path_factory.mktemp("whole")
    finished = instep.sft(model=tiny, out=out, on_log=logged.append, on_evaluate=evaluated.append, **SETTINGS)
    return finished, logged, evaluated


def test_callbacks_get_each_step_and_each_evaluation(whole):
    finished, logged, evaluated = whole
    assert logged == finished.history and column(evaluated, "step") == [0, 2, 4, 5]
    assert column(evaluated, "eval_loss") == [logged[0]["eval_start_loss"], *column(logged, "eval_loss")]
    assert {name for each in evaluated for name in each} == {"step", "eval_loss", "eval_perplexity"}


def test_a_stop_exports_the_model_and_the_same_call_ends_as_if_nothing_had_happened(tmp_path, tiny, whole):
    stopped = instep.sft(model=tiny, out=tmp_path, stop_when=lambda line: "eval_loss" in line, **SETTINGS)
    assert (stopped.step, stopped.exported_step, stopped.stopped) == (2, 2, True)
    assert instep.evaluate(tmp_path)["eval_loss"] == pytest.approx(stopped.history[-1]["eval_loss"], rel=1e-5)
    resumed = instep.sft(model=tiny, out=tmp_path, stop_when=lambda line: line["step"] == 5, **SETTINGS)
    assert not resumed.stopped and steady(resumed.history) == steady(whole[0].history)
    assert (resumed.model / "model.safetensors").read_bytes() == (whole[0].model / "model.safetensors").read_bytes()
    assert not list(tmp_path.glob("*earlier*"))


def test_under_a_launcher_rank_zeros_callbacks_decide_for_all(tmp_path, tiny, ranks, whole):
    def train(world):
        settings, logged = {"model": tiny, "out": tmp_path, "strategy": "shard", **SETTINGS}, []
        own = {"on_log": logged.append, "stop_when": lambda line: line["step"] == 1} if world.rank == 0 else {}
        assert instep.sft(**settings, **own).stopped
        with pytest.raises(instep.InputError if world.rank else ZeroDivisionError):
            instep.sft(**settings, on_log=lambda line: 1 / (3 - line["step"]))
        return column(instep.sft(**settings, on_log=logged.append).history, "step"), column(logged, "step")

    assert ranks(2).run(train) == [([1, 2, 3, 4, 5], [1, 4, 5]), ([1, 2, 3, 4, 5], [])]
    assert_same_run(read_metrics(tmp_path), whole[0].history)


def test_the_relay_outlasts_a_rank_that_dies_and_hands_back_an_exception():
    callbacks = Callbacks(on_log=lambda line: 1 / line["loss"])
    with pytest.raises(ZeroDivisionError, match="saved at step 2"), callbacks.raising_own_error():
        with relayed(callbacks) as ask:
            Client(ask.args[0]).close()
            assert [ask({"step": 1, "loss": 1}), ask({"step": 2, "loss": 0})] == ["continue", "fail"]
        raise instep.InputError("as the supervisor does")


def test_fit_takes_the_same_callbacks(tmp_path, ranks):
    def train(world):
        evaluated, settings = [], {"eval_data": Points(5, seed=1)}
        stopped = fit(tmp_path / "run", on_evaluate=evaluated.append, stop_when=lambda x: x["step"] == 4, **settings)
        assert (stopped.step, stopped.stopped, column(evaluated, "step")) == (4, True, [0, 3])
        assert steady(fit(tmp_path / "run", **settings).history) == steady(fit(tmp_path / "whole", **settings).history)

    ranks(1, "sim").run(train)


def test_a_pipeline_names_its_stage_and_goes_on_after_a_stop(tmp_path, tiny):
    settings = {"model": tiny, "data": pairs(20), "out": tmp_path, "algorithm": "dpo", "split": [1, 0, 1], "steps": 2}
    settings |= {"batch_size": 4, "eval_share": 0, "precision": "fp32", "progress": False}
    logged = []
    with pytest.raises(instep.StoppedError, match="In the sft stage: A callback stopped"):
        instep.pipeline(on_log=logged.append, stop_when=lambda line: True, **settings)
    result = instep.pipeline(on_log=logged.append, **settings)
    assert [(line["stage"], line["step"]) for line in logged] == [("sft", 1), ("sft", 2), ("dpo", 1), ("dpo", 2)]
    assert column(result.stages["sft"].history, "loss") == column(logged[:2], "loss")
