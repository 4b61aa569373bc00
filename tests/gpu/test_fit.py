"""`fit` on a real accelerator, with workers that are forked after it has started."""

import multiprocessing
from functools import partial

import pytest
import torch

from tests.api.toys import Points, attempt, column, network

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]


def resumed_with_objects(world, out):
    multiprocessing.set_start_method("fork", force=True)
    for steps in (3, 7):
        optimizer = torch.optim.Adagrad((model := network()).parameters(), lr=0.05)  # it has state before it moves
        outcome = attempt(
            world, out, make=lambda m=model: m, optimizer=optimizer, steps=steps, workers=2, eval_data=Points(5)
        )
    return outcome


def test_it_agrees_with_the_cpu(tmp_path, ranks):
    (found, _, _), (expected, _, _) = (
        ranks(1, device).run(partial(resumed_with_objects, out=tmp_path / device))[0] for device in ("cuda", "cpu")
    )
    for name in ("loss", "eval_loss"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=1e-3)
