import json

from instep.workflows.compare.results import Answer, Comparison
from tests.compatibility import surface

RECORDED = json.loads(surface.RECORD.read_text())


def test_no_public_name_or_parameter_has_gone():
    assert not surface.lost(RECORDED["names"], surface.names())


def test_no_command_or_flag_has_gone():
    assert not surface.lost(RECORDED["flags"], surface.flags())


def test_no_metric_has_gone(tmp_path, ranks):
    (present,) = ranks(1).run(lambda world: surface.metrics(tmp_path))
    assert not surface.lost(RECORDED["metrics"], present)


def test_a_loss_is_seen(monkeypatch):
    monkeypatch.delattr("instep.engine.engine.Engine.parameters")
    monkeypatch.delitem(surface.COMMANDS, "chat")
    assert surface.lost(RECORDED["names"], surface.names()) == ["Engine parameters"]
    assert "chat --temperature" in surface.lost(RECORDED["flags"], surface.flags())


def test_a_pipelines_comparison_has_the_methods_of_the_release():
    comparison = Comparison(["a", "b"], [], [[[Answer("", 1, True, 0.0)], [Answer("", 1, True, 1.0)]]])
    assert comparison.standings()[1].reward.value == comparison.duels()[0].gain.value == 1
