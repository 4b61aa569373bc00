import pytest

from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cpu_alone(monkeypatch):
    """For commands that run in the test's own process, which should not be tuned."""
    monkeypatch.setattr("instep.devices.cpu.accelerator.Cpu.tune", lambda self: None)
