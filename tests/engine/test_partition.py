from hypothesis import given
from hypothesis import strategies as st

from instep.engine.microbatch.partition import balance, cost_of, split

costs_lists = st.lists(st.integers(0, 500), max_size=40)


@given(costs_lists, st.integers(1, 6))
def test_every_item_is_in_one_local_batch_and_those_differ_by_at_most_one_item(costs, ranks):
    local_batches = balance(range(len(costs)), costs, ranks)
    assert sorted(index for local in local_batches for index in local) == list(range(len(costs)))
    loads = [cost_of(local, costs) for local in local_batches]
    assert max(loads) - min(loads) <= max(costs, default=0)
    assert bool(local_batches[0]) == bool(costs)


@given(costs_lists, st.integers(1, 900))
def test_only_a_single_item_may_exceed_the_budget(costs, budget):
    micro_batches = split(range(len(costs)), costs, budget)
    assert sorted(index for part in micro_batches for index in part) == list(range(len(costs)))
    assert all(part and (len(part) == 1 or cost_of(part, costs) <= budget) for part in micro_batches)


def test_local_batches_are_balanced_by_cost_not_by_count():
    assert balance(range(5), [8, 2, 2, 2, 2], 2) == [[0], [1, 2, 3, 4]]


def test_micro_batches_are_few_and_even():
    assert [len(part) for part in split(range(10), [1] * 10, 4)] == [4, 3, 3]
