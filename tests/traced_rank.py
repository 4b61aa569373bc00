"""One rank of a large job, traced with fake tensors and a fake process group, beside what `plan` says of it.

The engine, FSDP2, the model and the loss run as in a job, but no tensor has memory and no message leaves. The layers
are transformers' own, as `plan` assumes, and the update only makes its moments. `make traces` prints the large cases.
"""

import sys
import tempfile
import weakref
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.scaling import COMMON, MODELS
from instep.data.tokenized.sequence import TokenSequence
from instep.devices.contract import Accelerator, Memory
from instep.devices.ops.portable_attention import SegmentAttention
from instep.distributed.collectives.async_ops import Pending
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.microbatch import loss_sums
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.optim.adamw import AdamW
from instep.lm.forward.attention import PACKED
from instep.lm.forward.logprobs import FastPaths, Forward
from instep.workflows.plan.config import plan_config_class
from instep.workflows.plan.run import plan

ROW = 2048
TOLERANCE = 0.1
CASES = [
    ("8B", 32, {"devices": 8, "batch_size": 16}),
    ("8B", 8, {"devices": 8, "batch_size": 16, "strategy": "shard-optimizer"}),
    ("8B", 8, {"devices": 8, "batch_size": 24, "strategy": "shard"}),
    ("70B", 16, {"devices": 64, "batch_size": 128, "strategy": "shard", "activation_checkpointing": True}),
    ("70B", 8, {"devices": 64, "batch_size": 128, "shard_size": 8}),
]
"""The model's shape, its layers, and the job's settings."""


class Allocations(TorchDispatchMode):
    """The bytes of all storages that operators have made and that still live."""

    def __init__(self):
        super().__init__()
        self.used = self.peak = 0
        self._sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.used += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.used)

    def _forget(self, key):
        self.used -= self._sizes.pop(key)

    @contextmanager
    def following_resizes(self):
        """FSDP2 frees and takes the whole weights' memory by resizing it, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def resized(storage, size):
            resize(storage, size)
            self.note(storage)

        with mock.patch.object(torch.UntypedStorage, "resize_", resized):
            yield


class Card(Accelerator):
    name = device_type = "cpu"

    def __init__(self, capacity, allocations):
        self._capacity, self._allocations = capacity, allocations

    def read_memory(self):
        return Memory(self._allocations.used, self._allocations.peak, self._capacity - self._allocations.used)

    def precisions(self):
        return ("bf16",)

    def attention(self, packing, device):
        return SegmentAttention(packing, torch.device("meta"))  # told of the CPU, it would compute in fp32

    def place(self, model, device):
        pass


class MomentsOnly(AdamW):
    def step(self, **_):
        for master in self._masters():
            self.state[master] = self.state[master] or self._zero_moments(master)


class EchoWorld(World):
    """Rank 0 of `size` ranks that all do the same. It notes the bytes that each collective would send in a ring."""

    def __init__(self, card, size, group, sent, parent=None):
        local = {"local_rank": 0, "local_size": 1}
        super().__init__(card, torch.device("cpu"), None, **local, timeout=1, owns_process_group=False, parent=parent)
        self.size, self.process_group, self.sent = size, group, sent

    def partition(self, parts):
        own = list(next(iter(parts)))
        if len(own) == self.size:
            return self
        return EchoWorld(self.accelerator, len(own), dist.new_group(own), self.sent, self)

    def all_gather_object(self, value):
        return [value] * self.size

    def broadcast(self, tensor):
        return tensor

    def all_gather(self, tensor, out, async_op=False, **_):
        return self._send(out.nbytes, out, async_op)

    def reduce_scatter(self, source, out, async_op=False, **_):
        return self._send(source.nbytes, out, async_op, source)

    def all_reduce(self, tensor, **_):
        return self._send(2 * tensor.nbytes, tensor, False)

    def _send(self, size, result, async_op, source=None):
        if self.size > 1:
            self.sent.append(size * (1 - 1 / self.size))
        held = [source]  # until the wait, as a backend does
        return Pending(Future(), lambda: held.clear() or result) if async_op else result


@dataclass(frozen=True)
class Figures:
    messages: int
    sent: float
    peak: float


def planned_and_traced(shape, layers, settings):
    """The chosen layout, and its figures for a step: as `plan` gives them, and as traced."""
    config = transformers.LlamaConfig(**COMMON, **MODELS[shape] | {"num_hidden_layers": layers})
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        job = {"model": folder, "device_memory": "80GB", "max_length": ROW, "micro_tokens": ROW}
        made = plan("sft", plan_config_class("sft")(**job, **settings))
    size, step = made.taken.estimate, made.step
    planned = Figures(step.messages.count, step.messages.sent, size.held + size.micro_batch + step.held_gradients)
    dist.init_process_group("fake", rank=0, world_size=settings["devices"], store=FakeStore())
    try:
        return made.chosen, planned, _trace(config, made, settings["batch_size"])
    finally:
        dist.destroy_process_group()


def _trace(config, made, rows):
    layout, allocations, sent = made.chosen, Allocations(), []
    card = Card(made.machine.memory - made.taken.estimate.runtime, allocations)
    batch = [TokenSequence(np.arange(ROW), (np.arange(ROW) > 0).astype(np.float32))] * rows
    world = EchoWorld(card, made.machine.processes, dist.group.WORLD, sent)
    unread = mock.patch.object(loss_sums, "_totals", lambda groups: [1.0] * len(groups))
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with world, unread, fake, allocations, allocations.following_resizes():
        with mock.patch(
            "torch.distributed.device_mesh.DeviceMesh.from_group", _outside_modes(dist.DeviceMesh.from_group)
        ):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            model.set_attn_implementation(PACKED)
            forward = Forward(model, world, FastPaths(packing=True, chunked_head=True))
            engine = Engine(
                model,
                lambda masters: MomentsOnly([{"params": masters}], card, lr=1.0, betas=(0.9, 0.95)),
                world=world,
                precision="bf16",
                working_copies=True,
                blocks=model.model.layers,
                strategy=layout.strategy,
                shard_size=layout.shard_size,
            )
        engine.memory_plan = MemoryPlan(ROW, recompute=bool(layout.activation_checkpointing))
        sent.clear()
        allocations.peak = allocations.used
        engine.step(batch, forward.loss, cost=lambda row: len(row.ids), load=forward.load)
    return Figures(len(sent), sum(sent), allocations.peak)


def _outside_modes(function):
    """A device mesh reads the values of its tensor of ranks."""

    def call(*args):
        with torch.utils._python_dispatch._disable_current_modes():
            return function(*args)

    return call


def main():
    print("| model | layers | devices | layout | messages | GB sent | peak GB |\n|---|--:|--:|---|--:|--:|--:|")
    worst = 0
    for shape, layers, settings in CASES:
        layout, planned, traced = planned_and_traced(shape, layers, settings)
        pairs = list(zip(vars(planned).values(), vars(traced).values(), strict=True))
        worst = max(worst, *(abs(ours / found - 1) for ours, found in pairs))
        cells = ["{} / {}".format(*pairs[0]), *(f"{ours / 1e9:.1f} / {found / 1e9:.1f}" for ours, found in pairs[1:])]
        print(f"| {shape} | {layers} | {settings['devices']} | {layout.describe()} | {' | '.join(cells)} |", flush=True)
    print(f"\nEach cell is planned / traced. They differ by at most {worst:.1%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
