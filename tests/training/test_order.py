import math
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import batches
from instep.training.order import Order
from instep.training.schedule import Schedule


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 3), st.integers(0, 30))
def test_each_row_comes_once_an_epoch_and_a_resume_continues_the_same_order(rows, size, seed, start):
    whole = list(batches(range(rows), size, seed, epochs=3))
    per_epoch = math.ceil(rows / size)
    assert len(whole) == 3 * per_epoch
    for epoch in range(3):
        seen = [row for batch in whole[epoch * per_epoch : (epoch + 1) * per_epoch] for row in batch]
        assert sorted(seen) == list(range(rows))
    assert list(batches(range(rows), size, seed, epochs=3, start=start)) == whole[start:]


def test_the_order_follows_the_seed_and_the_epoch():
    first, second = batches(range(20), 20, seed=0, epochs=2)
    assert len({tuple(first), tuple(second), tuple(next(batches(range(20), 20, seed=1)))}) == 3
    assert list(batches("abc", 2, shuffle=False)) == [["a", "b"], ["c"]]
    assert len(list(islice(batches("abc", 2, epochs=None), 99))) == 99


@given(st.integers(1, 30), st.integers(1, 40), st.sampled_from([0.3, 1, 1.5, 3]), st.integers(0, 100))
def test_the_steps_for_some_epochs_are_the_fewest_that_get_there(rows, size, epochs, seen):
    order, wanted, steps, reached = Order(rows, size, 0), max(1, round(epochs * rows)), 0, seen
    upcoming = order.batches(seen)
    while reached < wanted:
        steps, reached = steps + 1, reached + len(next(upcoming))
    assert order.steps_until(epochs, seen) == steps


@pytest.mark.parametrize(
    ("shape", "warmup", "expected"),
    [
        ("linear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 0.3, [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ("constant", 0, [1] * 6),
    ],
)
def test_schedules(shape, warmup, expected):
    assert [Schedule(shape, warmup, 6).factor(step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)
