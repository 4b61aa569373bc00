import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import instep
from instep import Engine, InputError
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.engine.toy import Toy, plain_steps, sgd, toy_engine, toy_loss, toy_rows, toy_step, weights_of

# The last has fewer rows than there are ranks, and none for `rare`.
BATCHES = [toy_rows(), toy_rows(seed=2), toy_rows((3, 1), seed=3)]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("micro_cost", [None, 4])
def test_steps_equal_a_plain_loop(ranks, size, micro_cost):
    def train(world):
        engine = toy_engine(world, micro_cost=micro_cost, max_grad_norm=0.5)
        history = [(toy_step(engine, rows).loss, gradients(engine.parameters())) for rows in BATCHES]
        return history, weights_of(engine)

    expected, final = plain_steps(BATCHES, clip=0.5)
    results = ranks(size).run(train)
    for history, weights in results:
        for found, reference in zip(history, expected, strict=True):
            assert_same_step(found, reference)
        torch.testing.assert_close(weights, dict(final))
        torch.testing.assert_close(weights, results[0][1], rtol=0, atol=0)
    assert expected[0][1]["rare.weight"] is not None and expected[2][1]["rare.weight"] is None


def test_the_norm_is_reported_before_clipping(ranks):
    expected = torch.stack([g.norm() for g in plain_steps(BATCHES)[0][0][1].values() if g is not None]).norm()
    norms = ranks(2).run(lambda world: toy_step(toy_engine(world, max_grad_norm=0.01), BATCHES[0]).grad_norm)
    assert norms == [pytest.approx(float(expected), rel=1e-5)] * 2


def test_named_sums_are_each_divided_by_their_own_total(ranks):
    rows = toy_rows()

    def sums(model, part):
        return {
            "fit_loss": toy_loss(model, part),
            "size_loss": sum(model(row).mean() for row in part),
            "absent_loss": model(part[0]).sum(),
            "long": sum(len(row) > 4 for row in part),
        }

    def train(world):
        engine = toy_engine(world, micro_cost=2)
        report = engine.step(rows, sums, weight={"fit_loss": len, "absent_loss": lambda row: 0})
        return report, gradients(engine.parameters())

    model = Toy()
    fit, size = toy_loss(model, rows) / 27, sum(model(row).mean() for row in rows) / 7
    (fit + size).backward()
    for report, grads in ranks(3).run(train):
        assert_same_step((report.loss, grads), ((fit + size).item(), gradients(model.named_parameters())))
        expected = {"fit_loss": fit.item(), "size_loss": size.item(), "absent_loss": 0, "long": 3 / 7}
        assert report.metrics == pytest.approx(expected, rel=1e-5)


def test_map_gives_every_result_in_order_and_restores_modes(ranks):
    rows = toy_rows()

    def apply(world):
        engine = Engine(Toy(seed=world.rank), world=world, micro_cost=5)
        engine.model.out.eval()
        results = engine.map(rows, lambda m, part: [{"y": m(row), "on": m.training} for row in part], cost=len)
        lengths = engine.map(range(2), lambda m, lengths: lengths * 2, load=torch.tensor)
        return results, lengths, engine.map([], None), (engine.model.training, engine.model.out.training)

    for results, doubled, nothing, modes in ranks(3).run(apply):
        torch.testing.assert_close([result["y"] for result in results], [Toy()(row).detach() for row in rows])
        assert not any(result["on"] or result["y"].requires_grad for result in results)
        assert (doubled, nothing, modes) == ([0, 2], [], (True, False))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("working_copies", [False, True])
def test_lower_precisions_keep_fp32_masters_that_take_tiny_updates(ranks, precision, working_copies):
    def train(world):
        def loss(model, rows):
            cast = [row.to(model.out.weight.dtype) for row in rows]
            assert model(cast[0]).dtype != torch.float32
            return sum((model(x).float() - row.sum(1)).square().sum() for x, row in zip(cast, rows, strict=True))

        options = {"precision": precision, "working_copies": working_copies, "micro_cost": 5}
        engine = toy_engine(world, lambda parameters: torch.optim.SGD(parameters, lr=1e-5), **options)
        toy_step(engine, BATCHES[0], loss)
        return gradients(engine.parameters()), weights_of(engine)

    expected = plain_steps(BATCHES)[0][0][1]
    for grads, weights in ranks(2).run(train):
        assert 0 < gradient_error(grads, expected) < 0.03
        assert weights["out.bias"].dtype == torch.float32
        moved = Toy().out.bias.detach() - weights["out.bias"]
        torch.testing.assert_close(moved, 1e-5 * expected["out.bias"], rtol=0.1, atol=0)


def test_working_copies_keep_ties_leave_buffers_and_follow_the_masters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    model[1].weight = model[0].weight
    model.register_buffer("table", torch.rand(3))
    with instep.start("cpu") as world:
        engine = Engine(model, sgd, world=world, precision="bf16", working_copies=True)
        engine.step([0], lambda model, _: model(torch.ones(4, dtype=torch.bfloat16)).float().sum())
    assert model[1].weight is model[0].weight and "1.weight" not in engine.parameters()
    assert model.table.dtype == torch.float32
    assert torch.equal(model[0].weight, engine.parameters()["0.weight"].bfloat16())


def test_parameters_of_any_layout_train_and_resume_as_under_plain_adam():
    def make():
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        model.bias = nn.Parameter(torch.randn(6)[::2])
        return model

    images, plain = torch.randn(4, 2, 3, 3), make()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.1)
    with instep.start("cpu") as world:
        state = None
        for _ in range(2):
            engine = Engine(make(), lambda p: torch.optim.AdamW(p, lr=0.1, fused=True), world=world)
            if state:
                slots = state["optimizer"].items()
                state["optimizer"] = {name: {k: v.contiguous() for k, v in own.items()} for name, own in slots}
                engine.load_state_dict(state)
            engine.step(list(images), lambda model, part: model(part).square().sum(), load=torch.stack)
            state = engine.state_dict()
            optimizer.zero_grad()
            (plain(images).square().sum() / 4).backward()
            optimizer.step()
    torch.testing.assert_close(state["weights"], dict(plain.state_dict()))


def step_after_thawing(model, world):
    model.unused.requires_grad_(False)
    engine = Engine(model, sgd, world=world)
    model.requires_grad_(True)
    toy_step(engine, BATCHES[0])


def test_a_detached_loss_is_reported(caplog):
    with instep.start("cpu") as world:
        toy_step(toy_engine(world), BATCHES[0], lambda model, rows: toy_loss(model, rows).detach())
    assert "depends on no trained parameter" in caplog.text


def test_map_keeps_no_micro_batch_alive_through_a_view():
    bases = []

    def first_values(model, rows):
        assert all(base() is None for base in bases)
        whole = torch.ones(len(rows), 100)
        bases.append(weakref.ref(whole))
        return whole[:, 0]

    with instep.start("cpu") as world:
        assert toy_engine(world, micro_cost=1).map(range(3), first_values) == [1, 1, 1]


def test_torchs_own_sync_batch_norm_is_refused(ranks):
    def build(world):
        with pytest.raises(InputError, match=r"instep\.SyncBatchNorm\.convert"):
            Engine(nn.SyncBatchNorm(2), sgd, world=world)
        Engine(instep.SyncBatchNorm.convert(nn.SyncBatchNorm(2)), sgd, world=world)

    ranks(2).run(build)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.step([1], lambda m, p: m.out.weight * 2), r"has shape \(1, 4\)"),
        (lambda e: e.step([1], lambda m, p: {"accuracy": 1}), "Name the sum to train"),
        (lambda e: e.step([1], lambda m, p: m.out.bias.sum(), weight={"los": abs}), r"names \['los'\]"),
        (lambda e: e.step([1], None, weight=lambda item: -1), "add up to -1"),
        (lambda e: (e.optimizer.add_param_group({"params": [nn.Parameter()]}), e.step([1], None)), "did not give it"),
        (lambda e: step_after_thawing(e.model, e.world), "unused.weight was frozen"),
        (lambda e: e.map([1, 2], lambda m, p: [0]), "gave 1 for 2"),
        (lambda e: Engine(e.model, world=e.world).step([1], None), "has no optimizer"),
        (lambda e: Engine(e.model, e.optimizer, world=e.world), "a function that makes the optimizer"),
        (lambda e: Engine(e.model, world=e.world, precision="fp8"), "'fp8' does not work"),
    ],
)
def test_misuse_is_named(call, message):
    with instep.start("cpu") as world, pytest.raises(InputError, match=message):
        call(toy_engine(world))


def test_ranks_with_different_batches_are_refused(ranks):
    def train(world):
        with pytest.raises(InputError, match="rank 0 has 3 costing 12; rank 1 has 4 costing 17"):
            toy_step(toy_engine(world), toy_rows()[: 3 + world.rank])

    ranks(2).run(train)


def test_the_library_loads_no_transformers_and_the_supervisor_no_torch():
    program = (
        "import sys, instep, instep.cli.main, instep.cli.training.recipes; assert 'torch' not in sys.modules;"
        "[getattr(instep, name) for name in instep.__all__]; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
