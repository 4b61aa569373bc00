"""Packed rows, and attention written out a sequence at a time in fp64 for every kernel to agree with."""

from dataclasses import dataclass

import numpy as np
import torch

from instep.devices.ops.attention import Packing


def row_of(*segments):
    """Each segment is its length, or (length, an earlier segment, how much of that one's sequence it continues)."""
    lengths, contexts = [], []
    for segment in segments:
        length, parent, shared = (segment, 0, 0) if isinstance(segment, int) else segment
        own = np.arange(sum(lengths), sum(lengths) + length)
        contexts.append(np.r_[contexts[parent][:shared], own] if shared else own)
        lengths.append(length)
    return Packing(tuple(lengths), tuple(contexts))


BRANCHING = row_of(150, (41, 0, 140), (7, 1, 160), (1, 0, 13), 33, (9, 4, 33), 1)
PLAIN = row_of(150, 1, 40)


@dataclass(frozen=True)
class Layer:
    """One layer's kind of attention."""

    group: int = 2
    head_dim: int = 32
    value_dim: int | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    key_heads: int = 2

    def inputs(self, packing, dtype):
        """The upstream gradient, queries, keys, values and perhaps sinks. Queries lie by token, and keys by head."""
        generator, tokens = torch.Generator().manual_seed(0), sum(packing.lengths)
        heads, value_dim = self.key_heads * self.group, self.value_dim or self.head_dim

        def random(*shape):
            return torch.randn(shape, generator=generator).to(dtype)

        return [
            random(1, tokens, heads, value_dim),
            random(1, tokens, heads, self.head_dim).transpose(1, 2),
            random(1, self.key_heads, tokens, self.head_dim),
            random(1, tokens, self.key_heads, 2 * value_dim)[..., value_dim:].transpose(1, 2),
            *([random(heads) + 2] if self.sinks else []),
        ]

    def through(self, attention):
        options = {"scale": 1.5 * self.head_dim**-0.5, "window": self.window, "soft_cap": self.soft_cap}
        return lambda query, key, value, sinks=None: attention(query, key, value, **options, sinks=sinks)


LAYERS = {
    "plain": Layer(group=1),
    "window": Layer(group=3, window=37),
    "soft cap": Layer(head_dim=24, soft_cap=2.0),
    "sinks": Layer(window=5, sinks=True),
    "latent": Layer(group=1, head_dim=48, value_dim=32),
    "everything": Layer(head_dim=16, value_dim=40, window=70, soft_cap=50.0, sinks=True),
}


def written_out(packing, chunk=None):
    def attention(query, key, value, *, scale, window, soft_cap, sinks):
        outputs = []
        for length, context in zip(packing.lengths, packing.contexts, strict=True):
            keys, values = (
                each[0][:, context].repeat_interleave(query.shape[1] // key.shape[1], 0) for each in (key, value)
            )
            scores = query[0][:, context] @ keys.mT * scale
            scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
            visible = torch.ones(len(context), len(context)).tril().triu(1 - (window or len(context))).bool()
            chunks = torch.arange(len(context)) // (chunk or len(context))
            scores = scores.masked_fill(~visible | (chunks[:, None] != chunks), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(context), 1)], 2)
            outputs.append((scores.softmax(2)[..., : len(context)] @ values)[:, -length:])
        return torch.cat(outputs, 1).transpose(0, 1)[None]

    return attention


def results(attention, layer, inputs):
    """The output and the gradients."""
    upstream, *leaves = (tensor.detach() for tensor in inputs)
    output = layer.through(attention)(*(leaf.requires_grad_() for leaf in leaves))
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def assert_agrees(attention, packing, layer, dtype=torch.float32, device="cpu", chunk=None):
    inputs = layer.inputs(packing, dtype)
    found = results(attention, layer, [tensor.to(device) for tensor in inputs])
    expected = results(written_out(packing, chunk), layer, [tensor.double() for tensor in inputs])
    limit = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    for name, own, reference in zip(("out", "query", "key", "value", "sinks"), found, expected, strict=False):
        assert (own.dtype, own.shape) == (dtype, reference.shape), name
        assert (own.cpu().double() - reference).norm() <= limit * reference.norm(), name


def bytes_kept(attention, packing, layer, dtype=torch.float32):
    """What autograd holds for backward beyond the inputs, as a multiple of the output's size."""
    _, *leaves = (tensor.requires_grad_() for tensor in layer.inputs(packing, dtype))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = layer.through(attention)(*leaves)
    inputs = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in inputs) / output.nbytes
