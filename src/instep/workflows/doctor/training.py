"""Checks of training on the device, against the same small model computed a row at a time on the CPU."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from instep.devices.contract import Precision
from instep.devices.cpu.accelerator import Cpu
from instep.devices.trial import relative_error
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.optim.adamw import OPTIMIZERS
from instep.engine.report import StepReport
from instep.lm.forward.packing import pack
from instep.notices import logger
from instep.training.checkpoint.manager import Checkpoints
from instep.units import format_bytes

_TOLERANCES = {"fp32": 1e-5, "bf16": 3e-2, "fp16": 1e-2}
_ADAMW_TOLERANCE = 1e-3
"""An 8-bit moment may round to the next level."""
_VOCABULARY, _HIDDEN_SIZE, _HEADS = 50, 64, 4
_WINDOW, _SCALE = 6, 0.25
_LEARNING_RATE = 0.5
_SGD = partial(torch.optim.SGD, lr=_LEARNING_RATE)
_MORE_THAN_ANY_DEVICE = 1 << 48

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Model(nn.Module):
    """One transformer block, with tied weights, grouped-query attention and a parameter that is not contiguous."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _HIDDEN_SIZE)
        self.norm = nn.LayerNorm(_HIDDEN_SIZE)
        self.qkv = nn.Linear(_HIDDEN_SIZE, 2 * _HIDDEN_SIZE, bias=False)
        self.transposed = nn.Parameter(torch.empty(_HIDDEN_SIZE, _HIDDEN_SIZE).t())
        self.lm_head = nn.Linear(_HIDDEN_SIZE, _VOCABULARY, bias=False)
        self.lm_head.weight = self.embedding.weight
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=1 if parameter.dim() == 1 else 0.15, generator=generator)

    def forward(self, ids: Tensor, attend: Attend) -> Tensor:
        hidden = self.embedding(ids)
        heads = self.qkv(self.norm(hidden)).view(1, len(ids), 2 * _HEADS, -1).transpose(1, 2)
        attended = attend(*heads.split([_HEADS, _HEADS // 2, _HEADS // 2], dim=1))
        return self.lm_head(hidden + F.silu(attended.reshape(len(ids), _HIDDEN_SIZE) @ self.transposed)).float()


def _rows(world: World) -> list[np.ndarray]:
    """The global batch: rows of unequal length with a shared prefix, about four for each rank."""
    generator = np.random.default_rng(0)
    prompt = generator.integers(_VOCABULARY, size=9)
    return [np.r_[prompt, generator.integers(_VOCABULARY, size=8 + row % 5)] for row in range(4 * world.size + 1)]


def _loss(world: World, model: nn.Module, rows: list[np.ndarray]) -> Tensor:
    accelerator = world.accelerator
    row = pack([ids[:-1] for ids in rows], share=True, round_size=accelerator.round_size)
    arrays = (row.ids, np.concatenate(row.places), np.concatenate([ids[1:] for ids in rows]))
    ids, places, targets = (accelerator.send(torch.from_numpy(array), world.device) for array in arrays)
    kernel = accelerator.attention(row.packing, world.device)
    logits = model(ids, partial(kernel, scale=_SCALE, window=_WINDOW, soft_cap=None))
    return F.cross_entropy(logits[places], targets, reduction="sum")


def _plain_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    visible = torch.ones(query.shape[2], query.shape[2]).tril().triu(1 - _WINDOW).bool()
    return F.scaled_dot_product_attention(query, key, value, visible, scale=_SCALE, enable_gqa=True).transpose(1, 2)


def _step(engine: Engine, loss: Callable[..., Tensor] = _loss) -> StepReport:
    return engine.step(_rows(engine.world), partial(loss, engine.world), weight=lambda ids: len(ids) - 1, cost=len)


def _compare_with_cpu(engine: Engine, report: StepReport) -> str:
    model = _Model()
    rows = [torch.from_numpy(ids) for ids in _rows(engine.world)]
    logits = torch.cat([model(ids[:-1], _plain_attention) for ids in rows])
    loss = F.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]))
    before = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
    after = torch.cat([parameter.detach().cpu().flatten() for parameter in engine.parameters().values()])
    errors = {
        "loss": abs(report.loss / loss.item() - 1),
        "update": float(((before - after) / _LEARNING_RATE - gradient).norm() / gradient.norm()),
    }
    found = " and ".join(f"{name} {error:.0e}" for name, error in errors.items()) + " off the CPU's"
    if not all(error <= _TOLERANCES[engine.precision] for error in errors.values()):
        raise AssertionError(f"{found}, where {_TOLERANCES[engine.precision]:.0e} is allowed")
    return found


def check_step(precision: Precision, world: World) -> str:
    """Check one step. Each rank starts from other weights, so this also shows that all take over rank 0's."""
    engine = Engine(_Model(world.rank), _SGD, world=world, precision=precision, working_copies=True, micro_cost=45)
    return _compare_with_cpu(engine, _step(engine))


def check_adamw(world: World) -> str:
    """Check two updates by each of the recipes' optimizers against the CPU's."""
    errors = {}
    for name, kind in OPTIMIZERS.items():
        updates = []
        for accelerator, device in ((world.accelerator, world.device), (Cpu(), torch.device("cpu"))):
            generator = torch.Generator().manual_seed(0)
            weight = nn.Parameter(torch.zeros(16, 512, device=device))
            optimizer = kind([{"params": [weight]}], accelerator, lr=0.1, betas=(0.9, 0.95))
            for _ in range(2):
                weight.grad = torch.randn(weight.shape, generator=generator).to(device)
                optimizer.step()
            updates.append([weight])
        errors[name] = relative_error(*updates)
    found = " and ".join(f"{name} {error:.0e}" for name, error in errors.items()) + " off the CPU's"
    if not max(errors.values()) <= _ADAMW_TOLERANCE:
        raise AssertionError(f"{found}, where an update may differ by {_ADAMW_TOLERANCE:.0e}")
    return found


def check_memory(world: World) -> str:
    """Check that the device's memory figures count a tensor that it holds."""
    held = torch.ones(1 << 22, device=world.device)
    world.accelerator.end_step()
    world.accelerator.synchronize()
    memory = world.accelerator.memory()
    if min(memory.used, memory.peak) < held.nbytes or memory.available <= 0:
        raise AssertionError(f"while holding {held.nbytes} bytes, the device reports {memory}")
    return f"{format_bytes(memory.used)} used while holding {format_bytes(held.nbytes)}"


def check_recovery(world: World) -> str:
    """Check the retry after an out-of-memory error.

    The last rank gets the device's real error whenever a micro-batch holds more than two rows.
    """

    def oversized_loss(world: World, model: nn.Module, rows: list[np.ndarray]) -> Tensor:
        loss = _loss(world, model, rows)
        if world.rank == world.size - 1 and len(rows) > 2:
            torch.empty(_MORE_THAN_ANY_DEVICE, dtype=torch.uint8, device=world.device)[:1].zero_().cpu()
        return loss

    engine = Engine(_Model(), _SGD, world=world)
    logger.disabled = True  # The engine's notice of the retry would read as a fault of this machine.
    try:
        report = _step(engine, oversized_loss)
    finally:
        logger.disabled = False
    if not report.retries:
        raise AssertionError(f"taking {format_bytes(_MORE_THAN_ANY_DEVICE)} raised no error")
    return f"recovered, with {_compare_with_cpu(engine, report)}"


def check_checkpoint(scratch: Path | None, world: World) -> str:
    """Check that a checkpoint loads bit for bit, and that training continues alike from it."""
    adamw = partial(torch.optim.AdamW, lr=0.01, fused=world.accelerator.has_fused_optimizer())
    saved, loaded = (Engine(_Model(seed), adamw, world=world) for seed in (0, 1))
    _step(saved)
    with tempfile.TemporaryDirectory(prefix="instep-doctor-", dir=scratch) as own:
        folder = world.broadcast_object(own)
        if not Path(folder).is_dir():
            raise AssertionError(f"it can't see rank 0's folder {folder}; pass --scratch with a shared one")
        Checkpoints(folder, saved).save(1)
        Checkpoints(folder, loaded).resume()
        world.barrier()
    if not all(map(torch.equal, _state(saved), _state(loaded))) or len(_state(saved)) != len(_state(loaded)):
        raise AssertionError("the loaded weights or optimizer state differ from those that were saved")
    expected, actual = ([_step(engine).loss for _ in range(2)] for engine in (saved, loaded))
    if not np.allclose(actual, expected, rtol=1e-4):
        raise AssertionError(f"after loading, the losses are {actual} instead of {expected}")
    return "loaded bit for bit, and training continues alike"


def _state(engine: Engine) -> list[Tensor]:
    state = engine.state_dict()
    slots = [slot for _, own in sorted(state["optimizer"].items()) for _, slot in sorted(own.items())]
    return [tensor.cpu() for tensor in (*state["weights"].values(), *slots)]
