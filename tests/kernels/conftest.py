"""Tests of the Triton kernels. `make kernels` runs them without a GPU, and `make gpu` on one."""

import os
from importlib.util import find_spec

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture
def device():
    """Where kernels run: the CPU under the interpreter, or else the GPU."""
    import torch

    if not (INTERPRETED or torch.cuda.is_available()):
        pytest.skip("there is no GPU, and TRITON_INTERPRET is not set")
    return torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)


@pytest.fixture(params=["sm_80", "sm_90", "gfx942"])
def compiled(request):
    """A list, to which each launch adds its kernel as compiled for one chip, in place of running it."""
    from tests.kernels.ahead_of_time import compiling_for

    if INTERPRETED:
        pytest.skip("the interpreter compiles nothing")
    with compiling_for(request.param) as kernels:
        yield kernels
    assert kernels, "nothing was launched"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "compiled" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.compiled)
