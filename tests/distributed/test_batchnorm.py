import copy
import io
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from instep import SyncBatchNorm
from tests.distributed.worlds import caught, pool_for
from tests.ranks import Pool


def stock(dtype=torch.float32, **options):
    layer = nn.BatchNorm2d(4, **options).to(dtype)
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        parameter.data = torch.randn(4, generator=generator).to(dtype)
    return layer


def batch(seed, offset=0.0):
    """Rows and the gradient that reaches their output. Later rows have a different mean, as another rank's may."""
    generator = torch.Generator().manual_seed(seed)
    rows, gradient = torch.randn(2, 7, 4, 3, 2, generator=generator)
    return 2 * rows + torch.arange(7).view(7, 1, 1, 1) + offset, gradient


def run_layer(layer, own=slice(None), device="cpu", offset=0.0, dtype=torch.float32):
    """Two micro-batches in training and one in evaluation."""
    seen = {}
    for seed in (1, 2):
        rows, gradient = (each[own].to(dtype).to(device) for each in batch(seed, offset))
        output = layer(rows.requires_grad_())
        output.backward(gradient)
        seen |= {f"output {seed}": output.detach(), f"input gradient {seed}": rows.grad}
    if layer.track_running_stats:
        seen["evaluation"] = layer.eval()(batch(3, offset)[0].to(dtype).to(device)).detach()[own]
    summed = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return [{name: value.cpu() for name, value in part.items()} for part in (seen, summed, dict(layer.named_buffers()))]


def assert_equal_to_one_process(outcomes, expected, **tolerance):
    by_row, by_rank, statistics = zip(*outcomes, strict=True)
    joined = {name: torch.cat([each[name] for each in by_row]) for name in by_row[0]}
    summed = {name: sum(each[name] for each in by_rank) for name in by_rank[0]}
    torch.testing.assert_close([joined, summed, statistics[0]], expected, check_dtype=False, **tolerance)
    for each in statistics:
        torch.testing.assert_close(each, statistics[0], rtol=0, atol=0)


LOCAL_BATCHES = [slice(0, 5), slice(5, 5), slice(5, 7)]


def synchronised(world, options=(), **settings):
    layer = SyncBatchNorm.convert(stock(**dict(options)))
    world.accelerator.place(layer, world.device)
    return run_layer(layer, LOCAL_BATCHES[world.rank], world.device, **settings)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_local_batches_of_5_0_and_2_equal_batchnorm_on_all_7(three, options):
    assert_equal_to_one_process(three.run(synchronised, options), run_layer(stock(**options)))


def test_on_a_device_with_all_limits(ranks):
    assert_equal_to_one_process(pool_for(ranks, 3, "sim with all limits").run(synchronised), run_layer(stock()))


def test_a_large_mean_does_not_swamp_the_variance(ranks):
    """At 10,000 the mean of the squares has no fp32 digits left for a variance of 8."""
    outcomes = ranks(3).run(lambda world: synchronised(world, offset=1e4))
    exact = run_layer(stock(torch.float64), offset=1e4, dtype=torch.float64)
    assert_equal_to_one_process(outcomes, exact, rtol=2e-3, atol=5e-3)


def test_bf16_rows_keep_their_dtype_and_have_fp32_statistics(ranks):
    outcomes = ranks(3).run(lambda world: synchronised(world, dtype=torch.bfloat16))
    assert outcomes[0][0]["output 1"].dtype == torch.bfloat16
    expected = run_layer(stock(), dtype=torch.bfloat16)
    assert_equal_to_one_process(outcomes, expected, rtol=2e-2, atol=2e-2)
    torch.testing.assert_close(outcomes[0][2], expected[2])


def test_the_rows_of_a_dummy_micro_batch_count_for_nothing(ranks):
    def work(world):
        with world.filler() if world.rank == 1 else nullcontext():
            return run_layer(
                SyncBatchNorm.convert(stock(), world), [LOCAL_BATCHES[0], slice(0, 3), LOCAL_BATCHES[2]][world.rank]
            )

    outcomes = ranks(3).run(work)
    assert not outcomes[1][0]["input gradient 2"].any()
    outcomes[1][0] = {name: value[:0] for name, value in outcomes[1][0].items()}
    assert_equal_to_one_process(outcomes, run_layer(stock()))


@pytest.mark.parametrize("size", [1, 2])
def test_dummy_micro_batches_on_all_ranks_change_nothing(ranks, size):
    def work(world):
        with world.filler():
            return run_layer(SyncBatchNorm.convert(stock()))

    for seen, gradients, statistics in ranks(size).run(work):
        assert seen["output 1"].isfinite().all() and not any(each.any() for each in gradients.values())
        torch.testing.assert_close(statistics, dict(stock().named_buffers()))


def test_one_collective_forward_and_one_backward(ranks):
    """Rank 0 plays the layer's part by hand. One call more or fewer would be a mismatch."""

    def work(world):
        layer, (rows, gradient) = SyncBatchNorm(4), batch(1)
        if world.rank == 0:
            world.all_gather(torch.zeros(9))
            world.all_reduce(torch.zeros(8))
        else:
            layer(rows).backward(gradient)
        return world.all_gather_object(world.rank)

    assert ranks(2).run(work) == [[0, 1]] * 2


def test_one_value_in_all_is_refused_on_every_rank(ranks):
    for error in ranks(2).run(lambda world: caught(SyncBatchNorm(4), torch.ones(world.rank, 4))):
        assert isinstance(error, ValueError) and "one value per channel" in str(error)


def test_with_torchs_default_group_and_distributed_data_parallel(tmp_path):
    def work():
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        layer = SyncBatchNorm.convert(stock())
        outcome = run_layer(copy.deepcopy(layer), LOCAL_BATCHES[rank])
        model = nn.parallel.DistributedDataParallel(layer)
        for seed in (1, 2):
            rows, gradient = batch(seed)
            model(rows[LOCAL_BATCHES[rank]]).backward(gradient[LOCAL_BATCHES[rank]])
        return outcome, layer.weight.grad * 3

    with Pool(3, device=None) as pool:
        outcomes, averaged = zip(*pool.run(work), strict=True)
    expected = run_layer(stock())
    assert_equal_to_one_process(outcomes, expected)
    torch.testing.assert_close(averaged[1], expected[1]["weight"])


def test_with_no_group_it_is_batchnorm():
    torch.testing.assert_close(run_layer(SyncBatchNorm.convert(stock())), run_layer(stock()), rtol=0, atol=0)


def test_state_dicts_load_both_ways():
    trained = stock()
    run_layer(trained)
    ours, back = SyncBatchNorm(4), nn.SyncBatchNorm(4)
    ours.load_state_dict(trained.state_dict())
    back.load_state_dict(ours.state_dict())
    torch.testing.assert_close(back.state_dict(), trained.state_dict())


def test_convert_keeps_parameters_sharing_and_modes_and_reports_what_it_leaves(caplog):
    class WithActivation(nn.BatchNorm1d):
        def forward(self, input):
            return super().forward(input).relu()

    shared = nn.BatchNorm1d(4).eval()
    model = nn.Sequential(shared, nn.Sequential(nn.SyncBatchNorm(4), shared), WithActivation(4))
    before = model.state_dict(keep_vars=True)
    assert SyncBatchNorm.convert(model) is model
    assert isinstance(model[0], SyncBatchNorm) and model[0] is model[1][1] and not model[0].training
    assert isinstance(model[1][0], SyncBatchNorm) and model[1][0].training
    assert all(value is before[name] for name, value in model.state_dict(keep_vars=True).items())
    assert isinstance(model[2], WithActivation) and "2 is a WithActivation" in caplog.text


def test_a_module_that_knows_its_world_can_be_copied_and_saved():
    with instep.start("cpu") as world:
        layer = SyncBatchNorm.convert(stock(), world)
        torch.save(layer, io.BytesIO())
        assert copy.deepcopy(layer).world is world is layer.world
