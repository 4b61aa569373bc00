"""What a step sends at a real model's size, counted on one rank whose tensors have no memory."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from instep.devices.cpu.accelerator import Cpu
from instep.engine.parallel.messages import Traffic, step_traffic
from instep.engine.parallel.replicated import ReplicatedWeights

WIDTH, KEYS, INNER, VOCABULARY = 4096, 1024, 14336, 128256
ATTENTION = [(WIDTH, WIDTH), (KEYS, WIDTH), (KEYS, WIDTH), (WIDTH, WIDTH)]
LAYER = [*ATTENTION, (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER), (WIDTH,), (WIDTH,)]
LLAMA_8B = [(VOCABULARY, WIDTH), *LAYER * 32, (WIDTH,), (VOCABULARY, WIDTH)]
PARAMETERS = 8_030_261_248


@dataclass
class FakeWorld:
    """One rank of a group that moves nothing, and notes the bytes of each message."""

    size: int
    rank: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("meta"))
    accelerator: Cpu = field(default_factory=Cpu)
    messages: list[int] = field(default_factory=list)

    def has_backend_for(self, device):
        return False

    def broadcast(self, tensor):
        pass

    def reduce_scatter(self, source, out):
        assert source.numel() == self.size * out.numel()
        self.messages.append(source.nbytes)

    def all_gather(self, tensor, out):
        self.reduce_scatter(out, tensor)


def test_zero_1_of_llama_8b_on_8_ranks_sends_under_100_messages_as_planned():
    world = FakeWorld(size=8)
    parameters = {str(i): nn.Parameter(torch.empty(shape, device="meta")) for i, shape in enumerate(LLAMA_8B)}
    assert sum(map(torch.numel, parameters.values())) == PARAMETERS
    weights = ReplicatedWeights(parameters, world, set(), working_dtype=torch.bfloat16, sharded=True, offload=False)
    weights.zero_gradients()
    weights.reduce_gradients()
    weights.distribute(weights.masters)

    planned = step_traffic(PARAMETERS, 8, sharded=True, weight_itemsize=2)
    assert len(world.messages) == planned.messages == 90
    assert sum(world.messages) == 6 * PARAMETERS and planned.sent_bytes == 6 * PARAMETERS * 7 // 8
    assert max(world.messages) * 9 / 8 == pytest.approx(planned.buffer_bytes)
    assert planned.buffer_bytes < 0.02 * 4 * PARAMETERS


def test_a_small_model_sends_one_message_each_way_and_a_lone_rank_none():
    assert step_traffic(1000, 4, sharded=False, weight_itemsize=2) == Traffic(1, 6000, 0)
    assert step_traffic(1000, 4, sharded=True, weight_itemsize=2) == Traffic(2, 4500, 5000)
    assert step_traffic(1000, 1, sharded=True, weight_itemsize=2) == Traffic(0, 0, 0)
