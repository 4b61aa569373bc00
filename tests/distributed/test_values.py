"""Every collective, over shapes, layouts, dtypes and group sizes, against a reference worked out with numpy."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.distributed.cases import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    MOVING,
    REDUCING,
    Case,
    check,
    reductions_of,
)
from tests.distributed.worlds import SIMULATED, TRANSPORTS, pool_for


def dtypes_of(kind):
    return [each for each in FLOATS + INTEGERS + COMPLEX if "limits" not in kind or each not in (FLOATS[1], COMPLEX[1])]


@st.composite
def cases(draw, size, kind):
    operation = draw(st.sampled_from(REDUCING + MOVING))
    dtype = draw(st.sampled_from(dtypes_of(kind)))
    return Case(
        operation,
        dtype,
        shape=tuple(draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 17]), max_size=3))),
        op=draw(st.sampled_from(reductions_of(dtype))) if operation in REDUCING else "sum",
        root=draw(st.integers(0, size - 1)),
        strided=draw(st.booleans()),
        async_op=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
    )


WORLDS = [(1, "shared memory"), *((size, kind) for kind in TRANSPORTS for size in (2, 3, 4))]


@pytest.fixture(
    scope="module", params=[*WORLDS, *((2, kind) for kind in SIMULATED)], ids=lambda each: f"{each[0]} on {each[1]}"
)
def layout(request):
    return request.param


def test_the_transport_is_the_one_under_test(ranks, layout):
    size, kind = layout
    expected = "none" if size == 1 else "gloo" if kind == "gloo" else "shared memory"
    assert pool_for(ranks, size, kind).run(lambda world: world.transport.name) == [expected] * size


@settings(max_examples=60, phases=[Phase.generate])
@given(data=st.data())
def test_any_collective_equals_the_reference(ranks, layout, data):
    size, kind = layout
    check(pool_for(ranks, size, kind), [data.draw(cases(size, kind))])


def test_every_reduction_of_every_dtype(ranks, layout):
    size, kind = layout
    table = [Case("all_reduce", dtype, (2, 9), op) for dtype in dtypes_of(kind) for op in reductions_of(dtype)]
    check(pool_for(ranks, size, kind), table + [replace(case, operation="reduce_scatter") for case in table[::2]])


def test_scalars_empty_tensors_and_messages_longer_than_a_slot(ranks, layout):
    size, kind = layout
    table = [
        Case(operation, dtype, shape, root=size - 1, strided=strided, seed=1)
        for operation in REDUCING + MOVING
        for dtype, shape, strided in [
            (torch.int64, (), True),
            (torch.bool, (0,), False),
            (torch.float32, (140_001,), False),
        ]
    ]
    check(pool_for(ranks, size, kind), table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_are_bit_identical_on_all_ranks(ranks, layout, dtype):
    size, kind = layout

    def noise(rank, count):
        generator = torch.Generator().manual_seed(rank)
        return (torch.randn(count, generator=generator) * torch.randn(count, generator=generator).exp()).to(dtype)

    counts = (7, 4096, 4097, 8192, 8193, 65_536, 200_003)
    sums = pool_for(ranks, size, kind).run(
        lambda world: [world.all_reduce(noise(world.rank, count).to(world.device)).cpu() for count in counts]
    )
    for index, count in enumerate(counts):
        assert all(torch.equal(each[index], sums[0][index]) for each in sums)
        if kind == "shared memory":  # in rank order, in fp32, rounded once
            assert torch.equal(sums[0][index], sum(noise(rank, count).float() for rank in range(size)).to(dtype))


def test_nan_wins_a_minimum_and_a_maximum_in_shared_memory(ranks):
    def work(world):
        values = [math.nan if index == world.rank else 1.0 for index in range(3)]
        return [world.all_reduce(torch.tensor(values), op).isnan().tolist() for op in ("min", "max")]

    assert ranks(2).run(work) == [[[True, True, False]] * 2] * 2


@pytest.mark.parametrize("count", [4 * 2**20 + 5, 8 * 2**20 + 5])
@pytest.mark.parametrize("in_place", [(), (0,)])
def test_gathering_more_than_the_cache_holds_at_odd_addresses(ranks, count, in_place):
    def work(world):
        parts = torch.randint(256, (2, count), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        padded = torch.zeros(2 * count + 6, dtype=torch.uint8)
        out = padded[3:-3].view(2, count)
        own = out[world.rank].copy_(parts[world.rank]) if world.rank in in_place else parts[world.rank]
        return torch.equal(world.all_gather(own, out), parts), padded[:3].tolist() + padded[-3:].tolist()

    assert ranks(2).run(work) == [(True, [0] * 6)] * 2
