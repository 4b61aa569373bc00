"""A world's partitions: subgroups that work side by side and fail together."""

import itertools
from contextlib import suppress

import pytest
import torch

from instep.distributed.errors import WorkFailedError
from instep.engine.parallel.mesh import Mesh
from instep.errors import InputError
from tests.distributed.worlds import caught, pool_for

HYBRID = Mesh(4, "shard", shard_size=2, context_parallel=2)


def test_a_mesh_shards_and_divides_rows_among_neighbours(ranks):
    def work(world):
        groups = HYBRID.shard_group(world), HYBRID.replica_group(world), HYBRID.context_group(world)
        preset = Mesh(4, "shard")
        assert groups[0] is groups[2] and preset.shard_group(world) is world and preset.replica_group(world).size == 1
        assert "each rank from 0 to 3 once" in str(caught(world.partition, [[0, 1], [1, 3]]))
        return [group.all_gather_object(world.rank) for group in groups[:2]]

    assert ranks(4).run(work) == [[[0, 1], [0, 2]], [[0, 1], [1, 3]], [[2, 3], [0, 2]], [[2, 3], [1, 3]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "shard", "shard_size": 4}, "--shard-size is 4, but 6 ranks .* It can be 1, 2, 3, 6"),
        ({"context_parallel": 0}, "--context-parallel is 0"),
        ({"strategy": "shard-optimizer", "shard_size": 2}, "goes with the strategy shard only"),
        ({"strategy": "zero"}, "no strategy 'zero'"),
    ],
)
def test_a_mesh_that_the_ranks_cannot_form_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Mesh(6, **options)


@pytest.mark.parametrize("where", ["shared memory", "sim"])
def test_a_failure_at_any_point_releases_every_group_and_leaves_all_in_step(ranks, where):
    def work(world):
        rows, columns = HYBRID.shard_group(world), HYBRID.replica_group(world)

        def attempt(fails_before):
            values = [torch.full((3,), float(world.rank), device=world.device) for _ in range(5)]
            handles = []
            calls = [
                lambda: rows.all_reduce(values[0]),
                lambda: handles.append(columns.all_reduce(values[1], async_op=True)),
                lambda: handles.append(rows.all_reduce(values[2], async_op=True)),
                lambda: handles[0].wait(),
                lambda: columns.all_reduce(values[3]),
                lambda: handles[1].wait(),
                lambda: world.all_reduce(values[4]),
            ]
            try:
                for call in calls[:fails_before]:
                    call()
                return [int(value[0]) for value in values] if fails_before is None else world.mark_failed("no room")
            except WorkFailedError as error:
                for handle in handles:  # A handle that is waited for late must not start another round.
                    with suppress(WorkFailedError):
                        handle.wait()
                return error.reasons

        found = []
        for failing, point in itertools.product([(0,), (3,), (1, 2)], range(7)):
            reasons = attempt(point if world.rank in failing else None)
            assert reasons and set(reasons) <= set(failing) and set(reasons.values()) == {"no room"}
            found.append(attempt(None))
        return found

    for rank, found in enumerate(pool_for(ranks, 4, where).run(work, timeout=120)):
        row, column = (1, 5)[rank // 2], (2, 4)[rank % 2]
        assert found == [[row, column, row, column, 6]] * 21
