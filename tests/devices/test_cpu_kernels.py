"""The CPU's compiled kernels against torch in float64, for each set of instructions that this processor has."""

import pickle
import platform
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from instep.devices.cpu import native
from instep.devices.cpu.accelerator import Cpu
from instep.devices.cpu.attention import CompiledAttention
from instep.devices.cpu.decoding import CompiledDecoding
from instep.devices.cpu.layers import CompiledLayers
from instep.devices.ops import grad_accumulation
from instep.devices.ops.attention import Packing
from instep.devices.ops.layers import LayerKernels
from instep.devices.ops.paged_attention import PagedLayer, PageTable
from instep.devices.ops.portable_attention import SegmentAttention
from instep.errors import InputError
from tests.devices.paged import check_layer

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the kernels are for Linux on x86-64"
)
VARIANTS = {
    "avx2_fp32": (torch.float32, 32),
    "avx2_bf16": (torch.bfloat16, 32),
    "avx512_fp32": (torch.float32, 64),
    "avx512_bf16": (torch.bfloat16, 64),
    "amx_bf16": (torch.bfloat16, 64),
}


@dataclass
class Variant:
    native: native.Native
    dtype: torch.dtype

    @property
    def layers(self):
        return CompiledLayers(self.native)

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def check(self, found, expected):
        """Within the rounding of its dtype, relative to the largest value. Sums in fp32 must be that exact."""
        assert found.shape == expected.shape
        error = (found.double() - expected).abs().max() / expected.abs().max()
        assert error < (5e-6 if found.dtype == torch.float32 else 1.2e-2)

    def check_with_gradients(self, function, reference, *inputs):
        own, exact = ([x.detach().to(dtype).requires_grad_() for x in inputs] for dtype in (self.dtype, torch.float64))
        found, expected = function(*own), reference(*exact)
        assert found.dtype == self.dtype
        self.check(found, expected)
        with torch.no_grad():
            assert torch.equal(function(*own), found)
        upstream = self.random(*found.shape)
        found.backward(upstream)
        expected.backward(upstream.double())
        for a, b in zip(own, exact, strict=True):
            self.check(a.grad, b.grad)


@pytest.fixture(params=[(name, threads) for name in VARIANTS for threads in (1, 3)], ids=str)
def variant(request, monkeypatch):
    name, threads = request.param
    if not (table := getattr(native._kernels, name)):
        pytest.skip("this processor lacks the instructions")
    (dtype, vector_bytes), usual = VARIANTS[name], native.for_this_chip()
    monkeypatch.setattr(native.Native, "parts", lambda *_: threads)
    torch.manual_seed(0)
    tables = {**usual.tables, dtype: table}
    return Variant(replace(usual, tables=tables, vector_bytes=vector_bytes, faster_matmuls=frozenset(tables)), dtype)


def test_the_cpu_uses_them():
    packing = Packing((1,), (np.arange(1),))
    assert isinstance(Cpu().decoding(), CompiledDecoding)
    assert isinstance(Cpu().layer_kernels(), CompiledLayers)
    assert isinstance(Cpu().attention(packing, torch.device("cpu")), CompiledAttention)


def among_nans(variant, rows, columns, transposed):
    """Reading past a matrix's edge would spoil the result."""
    shape = (columns, rows) if transposed else (rows, columns)
    inner = torch.full((shape[0] + 2, shape[1] + 4), torch.nan, dtype=variant.dtype)[1:-1, 1:-3]
    inner.copy_(variant.random(*shape))
    return inner.T if transposed else inner


def check_matmul(variant, rows, columns, depth, left_transposed, right_transposed):
    left, right = (
        among_nans(variant, rows, depth, left_transposed),
        among_nans(variant, depth, columns, right_transposed),
    )
    bias, expected = variant.random(columns), left.double() @ right.double()
    margin = expected.abs().max() + 8  # so that a single small output is not held to its own size
    for in_fp32 in (False, True):
        found = variant.layers.matmul(left, right, bias + margin.item(), in_fp32=in_fp32)
        assert found.dtype == (torch.float32 if in_fp32 else variant.dtype)
        variant.check(found, expected + (bias + margin.item()).double())
    around = torch.full((rows + 2, columns), 2 * margin.item())
    variant.layers.add_matmul(around[1:-1], left, right)
    variant.check(around, F.pad(expected, (0, 0, 1, 1)) + 2 * margin)


@given(
    st.integers(1, 70),
    st.integers(1, 140),
    st.integers(1, 70) | st.sampled_from([64, 96]),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_matmuls_of_any_shape_and_layout(variant, rows, columns, depth, left_transposed, right_transposed):
    check_matmul(variant, rows, columns, depth, left_transposed, right_transposed)


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 9, 16, 23, 40, 49, 64, 65])
def test_matmuls_of_as_few_rows_as_decoding_has(variant, rows):
    check_matmul(variant, rows, 331, 96, False, True)


@pytest.mark.parametrize(
    "shape", [(200, 70, 4101), (1500, 20, 1020), (70, 130, 2048), (13, 65, 2080), (5, 5000, 64), (64, 50, 5440)]
)
def test_matmuls_beyond_a_block(variant, shape):
    for left_transposed, right_transposed in ((False, True), (False, False), (True, False)):
        check_matmul(variant, *shape, left_transposed, right_transposed)


def test_matmuls_can_take_turns_with_torchs(variant):
    """With AMX, each gives the same registers its own shapes."""
    for rows in (20, 70, 20):
        x, weight = variant.random(rows, 64), variant.random(72, 64)
        expected = x.double() @ weight.double().T
        variant.check(x @ weight.T, expected)
        variant.check(variant.layers.matmul(x, weight.T), expected)


def test_results_are_rounded_as_torch_rounds_them(variant):
    """Ties, the largest values and a NaN with all bits set, as a bias on a matmul of zeros."""
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0x7F800001, 0x40490FDB]
    values = torch.tensor(bits, dtype=torch.int32).view(torch.float32)
    values, zeros = torch.cat([values, -values]), torch.zeros(2 * len(bits), 2, dtype=variant.dtype)
    found = variant.layers.matmul(zeros[:1], zeros.T, values)
    torch.testing.assert_close(found[0], values.to(variant.dtype), rtol=0, atol=0, equal_nan=True)


def test_second_derivatives_are_refused(variant):
    x, weight = variant.random(2, 32).requires_grad_(), variant.random(32, 32).requires_grad_()
    for out in (variant.layers.linear(x, weight, None), variant.layers.rms_norm(x, weight[0], 1e-6, 0)):
        with pytest.raises(InputError, match="no second derivatives"):
            torch.autograd.grad(out.sum(), x, create_graph=True)


def test_a_pickle_holds_no_address():
    assert pickle.loads(pickle.dumps(native.for_this_chip())) is native.for_this_chip()


def test_what_the_kernels_cannot_read_is_left_to_torch(variant):
    layers, x, weight = variant.layers, variant.random(2, 32), variant.random(32, 32)
    assert layers.linear(x[:0], weight, None).shape == (0, 32)
    assert layers.linear(x.half(), weight.half(), None).dtype == torch.float16
    variant.check(layers.linear(x[:, ::2], weight[::2, ::2], None), x[:, ::2].double() @ weight[::2, ::2].double().T)
    for wrong in (x[:, :16], x.double()):
        with pytest.raises(RuntimeError):
            layers.linear(wrong, weight, None)
    emptied = weight.clone()
    emptied.untyped_storage().resize_(0)
    assert not variant.native.takes(x, emptied)
    assert layers.rms_norm(x, weight[0, :16], 1e-5, 0) is None
    assert layers.rotate(x[None, None], x[None, :, :16], x[None, :, :16]) is None
    with pytest.raises(ValueError, match="can't be added"):
        layers.add_matmul(torch.zeros(2, 31), x, weight)
    heads = [x[None, None, :1]] * 3
    layer = CompiledDecoding(variant.native).cache_layer(*heads)
    layer.resize(2)
    for entry in ([16, 16, 1], [0, 32, 1], [0, 16, 2], [0, 16, -1]):
        with pytest.raises(ValueError, match="lies outside"):
            layer.attend(PageTable(torch.tensor([entry])), *heads, scale=1.0, window=None, soft_cap=None)
    with pytest.raises(ValueError, match="outside the row"):
        CompiledAttention(variant.native, Packing((2,), (np.array([0, 2]),)), None)


def test_the_linear_layer(variant):
    inputs = variant.random(2, 19, 50), variant.random(33, 50), variant.random(33)
    variant.check_with_gradients(
        lambda *given: variant.layers.linear(*given).mul_(2), lambda *g: 2 * F.linear(*g), *inputs
    )


def test_a_linear_layers_gradient_goes_straight_to_its_sum(variant):
    """The weight is tied to an embedding, whose part of the gradient is left to autograd."""
    weight, ids, uses = variant.random(9, 20).requires_grad_(), torch.tensor([3, 1, 1]), []
    embedding, head = (weight.detach().double().requires_grad_() for _ in range(2))
    F.linear(F.embedding(ids, embedding), head).sum().backward()
    total = torch.ones(9, 20)
    with grad_accumulation.accumulating_into(
        {id(weight): grad_accumulation.GradientSum(total, lambda: uses.append(1))}
    ):
        variant.layers.linear(F.embedding(ids, weight), weight, None).sum().backward()
    assert (len(uses), grad_accumulation.take(id(weight))) == (1, None)
    variant.check(total.to(variant.dtype), head.grad + 1)
    variant.check(weight.grad, embedding.grad)


@pytest.mark.parametrize(("size", "offset"), [(48, 0), (37, 1), (5, 0)])
def test_the_norm(variant, size, offset):
    variant.check_with_gradients(
        lambda x, weight: variant.layers.rms_norm(x.transpose(1, 2), weight, 1e-4, offset),
        lambda x, weight: F.rms_norm(x.transpose(1, 2), (size,), weight + offset, 1e-4),
        variant.random(1, 5, 3, size) / 100,
        variant.random(size),
    )


@pytest.mark.parametrize("head_dim", [64, 6, 40])
def test_rope_rotates_elements_half_a_head_apart(variant, head_dim):
    cosines, sines = variant.random(2, 1, 5, head_dim)
    variant.check_with_gradients(
        lambda x: variant.layers.rotate(x, cosines, sines),
        lambda x: x * cosines + torch.cat([-x[..., head_dim // 2 :], x[..., : head_dim // 2]], 3) * sines,
        variant.random(1, 5, 3, head_dim).transpose(1, 2),
    )


@pytest.mark.parametrize("vocabulary", [5, 2500])
def test_reading_logits(variant, vocabulary):
    logits, targets = torch.randn(7, vocabulary) * 9 + 200, torch.randint(vocabulary, (7,))
    scaled = (logits.double() * 0.5).requires_grad_()
    log_probs = -F.cross_entropy(scaled, targets, reduction="none")
    expected = (
        log_probs,
        torch.distributions.Categorical(logits=scaled).entropy(),
        *torch.autograd.grad(-log_probs.sum(), scaled),
    )
    found = LayerKernels().read_logits(logits.clone(), targets, 0.5, entropy=True, grad_dtype=variant.dtype)
    for own, exact in zip(found, expected, strict=True):
        variant.check(own, exact.detach())


def test_a_nan_stays_one(variant):
    """The engine skips a step by its loss, so no kernel may hide one."""
    x, layers = variant.random(1, 1, 3, 40), variant.layers
    x[0, 0, 1, 7] = torch.nan
    attention = CompiledAttention(variant.native, Packing((3,), (np.arange(3),)), None)
    clean = torch.ones_like(x)
    assert layers.rms_norm(x, clean[0, 0, 0], 1e-5, 0)[0, 0, 1].isnan().all()
    assert attention(clean, x, clean, scale=1, window=None, soft_cap=None)[0, 1:].isnan().all()
    log_probs, *_ = layers.read_logits(x[0, 0].float(), torch.zeros(3).long(), 1, entropy=False, grad_dtype=None)
    assert log_probs.isnan().tolist() == [False, True, False]


def branching_row():
    """A long segment, two that continue parts of it, one of a single token and one by itself."""
    lengths, shared = (300, 41, 7, 1, 33), (0, 290, 13, 9, 0)
    starts = np.cumsum([0, *lengths])
    return Packing(lengths, tuple(np.r_[: shared[n], starts[n] : starts[n + 1]] for n in range(len(lengths))))


@pytest.mark.parametrize(("head_dim", "group", "window"), [(64, 3, None), (20, 1, None), (80, 5, 37), (7, 2, 4)])
def test_packed_attention_is_that_of_separate_rows(variant, head_dim, group, window):
    packing = branching_row()

    def separately(query, key, value):
        outputs = []
        for length, context in zip(packing.lengths, packing.contexts, strict=True):
            keys, values = (heads[0][:, context].repeat_interleave(group, 0) for heads in (key, value))
            visible = torch.ones(len(context), len(context)).tril().triu(1 - (window or 999)).bool()
            scores = (query[0][:, context] @ keys.transpose(1, 2) * 0.2).masked_fill(~visible, -torch.inf)
            outputs.append((scores.softmax(2) @ values)[:, -length:])
        return torch.cat(outputs, 1).transpose(0, 1)[None]

    inputs = [variant.random(1, sum(packing.lengths), n, head_dim).transpose(1, 2) for n in (2 * group, 2, 2)]
    for attention in (CompiledAttention(variant.native, packing, None), SegmentAttention(packing, torch.device("cpu"))):
        variant.check_with_gradients(
            lambda *given, own=attention: own(*given, scale=0.2, window=window, soft_cap=None), separately, *inputs
        )


def test_threads_change_no_bit_of_attentions_gradients(variant, monkeypatch):
    attention, found = CompiledAttention(variant.native, branching_row(), None), []
    inputs = [variant.random(1, heads, 382, 32).requires_grad_() for heads in (2, 1, 1)]
    for threads in (1, 2, 4):
        monkeypatch.setattr(native.Native, "parts", lambda *_, threads=threads: threads)
        out = attention(*inputs, scale=0.2, window=None, soft_cap=None)
        found.append(torch.cat(torch.autograd.grad(out.square().sum(), inputs), 1))
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


@pytest.mark.parametrize(("head_dim", "group"), [(32, 1), (96, 5)])
@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (7, None), (20, 1.5)])
def test_cached_attention_is_that_of_separate_rows(variant, head_dim, group, window, soft_cap, monkeypatch):
    monkeypatch.delattr(PagedLayer, "attend")
    sizes, tolerance = (2, group, head_dim, head_dim), 3e-5 if variant.dtype == torch.float32 else 2e-2
    make_layer = CompiledDecoding(variant.native).cache_layer
    check_layer(make_layer, variant.dtype, "cpu", sizes, tolerance, window=window, soft_cap=soft_cap)
