"""The simulated device is only worth testing on if it refuses what real ones refuse, and computes what they compute."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from instep.devices.contract import Limits
from instep.devices.registry import find_accelerator
from instep.errors import InputError
from instep.testing.sim import ALL_LIMITS, SimulatedOutOfMemory, simulate
from tests.ranks import Pool


@pytest.fixture
def on_sim(ranks):
    return lambda function: ranks(1, "sim").run(function)[0]


def test_tensors_of_other_devices_are_refused(on_sim):
    def body(world):
        ones = torch.ones(3, device=world.device)
        assert (type(ones), ones.device.type) == (torch.Tensor, "sim")
        for mistake in (lambda: ones + torch.ones(3), lambda: torch.cat([torch.ones(3), ones])):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        with pytest.raises((RuntimeError, AssertionError)):
            ones.cuda()
        with pytest.raises(TypeError, match="sim"):
            ones.numpy()
        return (ones * torch.tensor(2.0))[torch.tensor([0, 2])].tolist()

    assert on_sim(body) == [2.0, 2.0]


def test_views_in_place_operators_and_copies_behave_as_on_the_cpu(on_sim):
    def play(device):
        flat = torch.arange(12.0, device=device)
        view = flat[2:8].view(2, 3).t()
        view.mul_(2).transpose_(0, 1)
        grown = torch.cat([flat, flat], out=torch.empty(0, device=device))
        parameter = torch.nn.Parameter(flat[:4])
        parameter.data = parameter.data.to(torch.bfloat16)
        duplicate = copy.deepcopy(view).zero_()
        torch.save(flat, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        return [(each.tolist(), each.stride(), each.dtype) for each in (flat, view, grown, parameter, duplicate, saved)]

    assert on_sim(lambda world: play(world.device)) == play("cpu")


def test_a_transformers_model_trains_and_decodes_as_on_the_cpu(on_sim):
    def body(world):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(
            vocab_size=99, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.2, **sizes
        )
        reference, ids = LlamaForCausalLM(config), torch.randint(99, (2, 17))
        world.accelerator.place(model := copy.deepcopy(reference), world.device)
        assert model.lm_head.weight is model.model.embed_tokens.weight

        def results(model, ids):
            model(ids, labels=ids).loss.backward()
            with torch.autocast(ids.device.type, torch.bfloat16):
                dtype = model(ids).logits.dtype
            gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])
            return gradient, dtype, model.generate(ids[:1], max_new_tokens=6, do_sample=False).tolist()

        return results(model, ids.to(world.device)), results(reference, ids)

    (gradient, *rest), (expected, *expected_rest) = on_sim(body)
    assert (gradient - expected).norm() < 1e-5 * expected.norm()
    assert rest == expected_rest


def test_memory_is_counted_limited_and_given_back(on_sim):
    def body(world):
        accelerator = world.accelerator
        with simulate(free=10_000):
            before = accelerator.memory()
            view = torch.zeros(2_000, device=world.device)[:1]
            assert accelerator.memory().available == 2_000
            with pytest.raises(SimulatedOutOfMemory) as raised:
                torch.zeros(1_000, device=world.device)
            assert accelerator.is_out_of_memory(raised.value) and not isinstance(raised.value, torch.OutOfMemoryError)
            del view
            after = accelerator.memory()
        assert (after.used, after.peak) == (before.used, before.used + 8_000)

    on_sim(body)


def test_an_exception_in_a_hook_or_a_recomputation_reaches_the_caller(on_sim):
    """Left to torch, either aborts the process."""

    def body(world):
        leaf = torch.ones(1_000, device=world.device, requires_grad=True)
        hooked = leaf * 2
        hooked.register_hook(lambda gradient: {}["in the hook"])
        with pytest.raises(KeyError, match="in the hook"):
            hooked.sum().backward()
        recomputed = checkpoint(lambda x: x.exp().exp().sum(), leaf, use_reentrant=False)
        with simulate(free=100), pytest.raises(SimulatedOutOfMemory):
            recomputed.backward()

    on_sim(body)


def test_waits_for_the_device_are_counted_where_they_happen(on_sim):
    def body(world):
        values, host = torch.arange(4.0, device=world.device), torch.ones(4)
        indices = values.long()
        waiting = [
            lambda: values[0].item(),
            lambda: values.tolist(),
            lambda: bool(values.any()),
            lambda: values[values > 1],
            lambda: values.nonzero(),
            lambda: values.repeat_interleave(indices),
            lambda: host.to(world.device),
            lambda: torch.tensor([1, 2], device=world.device),
            lambda: world.accelerator.synchronize(),
        ]
        queued = [
            lambda: (values @ values).exp(),
            lambda: values[indices],
            lambda: values.repeat_interleave(2),
            lambda: values.to(torch.bfloat16),
            lambda: world.accelerator.send(host, world.device),
        ]
        counts = []
        for action in waiting + queued:
            with simulate() as device:
                action()
            assert all(place.startswith(action.__code__.co_filename) for place in device.synchronizations)
            counts.append(device.synchronizations.total())
        assert counts == [1] * len(waiting) + [0] * len(queued)

    on_sim(body)


def test_launches_and_the_bytes_that_they_move_are_counted(on_sim):
    def body(world):
        table, indices = torch.ones(100, 10, device=world.device), torch.tensor([1, 2], device=world.device)
        row, halves = table[0].clone(), table.half()
        cases = {
            "a view": (lambda: table.T[2:].unsqueeze(0), 0, 0),
            "an allocation": (lambda: torch.empty_like(table), 0, 0),
            "elementwise": (lambda: table.exp(), 1, 8000),
            "in place": (lambda: table.mul_(row.expand(100, 10)), 1, 8040),
            "into an output": (lambda: torch.neg(row, out=table[0]), 1, 80),
            "a fill": (lambda: table.zero_(), 1, 4000),
            "a cast": (lambda: table.half(), 1, 6000),
            "a matmul": (lambda: table.T @ table, 1, 8400),
            "a widening matmul": (lambda: torch.mm(halves.T, halves, out_dtype=torch.float32), 1, 4400),
            "a gather": (lambda: table.index_select(0, indices), 1, 16 + 2 * 80),
            "a scatter": (lambda: table.index_copy_(0, indices, halves[:2].float()), 2, 120 + 16 + 2 * 80),
            "a list": (lambda: torch._foreach_mul_([table, row], 2), 1, 8080),
        }
        for name, (action, launches, moved) in cases.items():
            with simulate() as device:
                action()
            assert (device.launches.total(), device.bytes_moved.total()) == (launches, moved), name

    on_sim(body)


def test_distinct_shapes_are_counted_by_operator(on_sim):
    def body(world):
        with simulate() as device:
            for size in (3, 5, 3):
                torch.ones(size, device=world.device).exp()
        return device.shapes["exp"]

    assert on_sim(body) == {((3,),), ((5,),)}


def test_float64_is_refused_only_under_that_limit(on_sim):
    def body(world):
        ones = torch.ones(2, device=world.device)
        with simulate(Limits(no_float64=True)), pytest.raises(TypeError, match="float64"):
            ones.double()
        return ones.double().dtype

    assert on_sim(body) == torch.float64


def test_the_backend_refuses_foreign_buffers_and_what_its_limits_say():
    def body():
        import os

        device = find_accelerator("sim").select(0, 1)
        rank = int(os.environ["RANK"])
        dist.init_process_group(
            "simccl", store=dist.FileStore(os.environ["INSTEP_STORE_FILE"], 2), rank=rank, world_size=2
        )
        own = torch.full((2,), rank + 1, device=device)
        gathered = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(gathered, own)
        refused = [
            (Limits(), "device type cpu", lambda: dist.all_reduce(torch.ones(2))),
            (Limits(), "got a buffer on cpu", lambda: dist.all_gather([each.cpu() for each in gathered], own)),
            (Limits(), "contiguous", lambda: dist.all_reduce(torch.ones(2, 2, device=device).t())),
            (Limits(no_int64_collectives=True), "int64", lambda: dist.all_reduce(own)),
            (Limits(no_average_collective=True), "average", lambda: dist.all_reduce(own.float(), dist.ReduceOp.AVG)),
            (Limits(host_staged_collectives=True), "Stage them", lambda: dist.all_reduce(own.float())),
        ]
        for limits, words, call in refused:
            with simulate(limits), pytest.raises(RuntimeError, match=words):
                call()
        dist.all_reduce(own)
        return torch.stack(gathered).tolist(), own.tolist()

    with Pool(2, device=None) as pool:
        assert pool.run(body) == [([[1, 1], [2, 2]], [3, 3])] * 2


def test_the_environment_sets_limits_and_memory():
    def describe():
        try:
            accelerator = find_accelerator("sim")
        except InputError as error:
            return str(error)
        return accelerator.limits, accelerator.backend, accelerator.memory().available

    def under(**env):
        with Pool(1, device=None, env=env) as pool:
            return pool.run(describe)[0]

    assert under(INSTEP_SIM_LIMITS="all", INSTEP_SIM_MEMORY="2MB") == (ALL_LIMITS, "gloo", 2_000_000)
    assert under(INSTEP_SIM_LIMITS="fixed_shapes")[:2] == (Limits(fixed_shapes=True), "simccl")
    assert "names 'fixed', which is no limit" in under(INSTEP_SIM_LIMITS="fixed")
