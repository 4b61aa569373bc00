"""The GPU's layer kernels one by one: against float64, in their trials, and compiled at real models' sizes."""

import pytest
import torch
import torch.nn.functional as F

from instep.devices.ops.layers import ACTIVATIONS
from instep.devices.triton import cross_entropy, gated_activation, layer_trials, rms_norm, rope
from tests.kernels.layer_kit import SWITCHES, all_on, widening_matmuls

LIMITS = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 1e-2}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, at infinities
every_dtype = pytest.mark.parametrize("dtype", LIMITS, ids=str)


@pytest.fixture
def kernels(device):
    torch.manual_seed(0)
    with widening_matmuls():
        yield all_on(device)


def assert_close(found, expected, dtype):
    for own, exact in zip(found, expected, strict=True):
        assert own.shape == exact.shape
        assert (own.cpu().double() - exact).norm() <= LIMITS[dtype] * exact.norm()


def check(device, dtype, fused, plain, *inputs):
    """Outputs and gradients. The upstream gradients have other strides than the outputs."""
    inputs = [tensor.to(dtype) for tensor in inputs]
    own, exact = ([t.to(*to, copy=True).requires_grad_() for t in inputs] for to in [(device,), (torch.float64,)])
    found, expected = fused(*own), plain(*exact)
    upstream = [torch.randn(output.mT.shape).to(dtype).mT for output in expected]
    assert all(output.dtype == dtype for output in found)
    assert_close(found, expected, dtype)
    with torch.no_grad():
        assert all(map(torch.equal, fused(*own), found))
    gradients = torch.autograd.grad(found, own, [each.to(device) for each in upstream])
    assert_close(gradients, torch.autograd.grad(expected, exact, [each.double() for each in upstream]), dtype)


@every_dtype
@pytest.mark.parametrize(("shape", "offset"), [((1, 5, 7, 48), 0), ((1, 1, 3, 2100), 1), ((2, 1, 1, 5), 0)])
def test_the_norm(kernels, device, dtype, shape, offset):
    check(
        device,
        dtype,
        lambda x, weight: [kernels.rms_norm(x.transpose(1, 2), weight, 1e-4, offset)],
        lambda x, weight: [F.rms_norm(x.transpose(1, 2), shape[-1:], weight + offset, 1e-4)],
        torch.randn(shape) / 100,
        torch.randn(shape[-1]),
    )


@every_dtype
@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("used", [slice(2), slice(1), slice(1, 2)], ids=["both", "the norm", "the sum"])
def test_the_norm_with_its_residual(kernels, device, dtype, adds, used, monkeypatch):
    monkeypatch.setattr(rms_norm, "_PARTIAL_SUMS", 2)  # so that one program takes several tiles
    weight = torch.randn(600).to(dtype)

    def fused(x, *rest):
        own_weight = rest[-1] if used.start is None else weight.to(device)
        return kernels.add_rms_norm(x, rest[0] if adds else None, own_weight, 1e-2, 0)[used]

    def plain(x, *rest):
        total = x + rest[0] if adds else x * 1
        return [F.rms_norm(total, (600,), rest[-1] if used.start is None else None, 1e-2), total][used]

    check(device, dtype, fused, plain, *torch.randn(1 + adds, 1, 9, 600), *[weight] * (used.start is None))


@every_dtype
@pytest.mark.parametrize(("heads", "key_heads", "head_dim", "rows"), [(14, 2, 64, 3), (3, 3, 6, 1), (20, 5, 160, 2)])
def test_rope(kernels, device, dtype, heads, key_heads, head_dim, rows):
    """The queries and keys are parts of one projection's output, as in Phi-3."""
    cosines, sines = torch.randn(2, 1, rows, head_dim).to(dtype)

    def parts(x):
        return x.transpose(1, 2).split([heads, key_heads], 1)

    def turned(x):
        return x * cosines + torch.cat([-x[..., head_dim // 2 :], x[..., : head_dim // 2]], 3) * sines

    check(
        device,
        dtype,
        lambda x: kernels.rotate_both(*parts(x), cosines.to(device), sines.to(device)),
        lambda x: [turned(part) for part in parts(x)],
        torch.randn(1, rows, heads + key_heads, head_dim),
    )


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("width", [7, 1100])
def test_the_gated_activation(kernels, device, dtype, activation, width):
    both, upstream = (3 * torch.randn(3, 2 * width)).to(dtype), torch.randn(3, width).to(dtype)
    both[0, :2], both[0, width : width + 2] = torch.tensor([-300, 300]), 0.01
    exact = both.double().requires_grad_()
    expected = ACTIVATIONS[activation](exact[:, :width]) * exact[:, width:]
    halves, by_both = both.to(device).chunk(2, 1), torch.full_like(both, torch.nan, device=device)
    again = kernels.gate_backward(*halves, activation, upstream.to(device, copy=True), *by_both.chunk(2, 1))
    assert torch.equal(again, kernels.gate(*halves, activation))
    assert_close([again, by_both], [expected, *torch.autograd.grad(expected, exact, upstream.double())], dtype)


@pytest.mark.parametrize(("dtype", "grad_dtype"), [*((each, each) for each in LIMITS), (torch.float32, torch.float16)])
@pytest.mark.parametrize(("vocabulary", "soft_cap", "centre"), [(5, None, 0), (17001, None, -200), (8200, 4.0, 0)])
def test_reading_logits(kernels, device, dtype, grad_dtype, vocabulary, soft_cap, centre):
    logits = (torch.randn(3, vocabulary) * torch.tensor([[9], [1], [0.1]]) + centre).to(dtype)
    targets = torch.tensor([0, vocabulary - 1, 3])
    scaled = (logits.double() * 0.5).requires_grad_()
    softmax = torch.distributions.Categorical(logits=soft_cap * (scaled / soft_cap).tanh() if soft_cap else scaled)
    log_probs, given = softmax.log_prob(targets), logits.to(device, copy=True)
    rest = targets.to(device), 0.5, soft_cap
    alone = kernels.read_logits(given, *rest, entropy=False, grad_dtype=None)
    *found, grads = kernels.read_logits(given, *rest, entropy=True, grad_dtype=grad_dtype)
    assert_close([alone[0], *found], [log_probs, log_probs, softmax.entropy()], torch.float32)
    assert_close([grads], torch.autograd.grad(-log_probs.sum(), scaled), grad_dtype)
    assert (alone[1:], grads.dtype, grads is given) == ((None, None), grad_dtype, dtype == grad_dtype)


def test_a_nan_stays_one_and_so_does_a_target_that_is_no_token(kernels, device):
    """The engine skips a step by its loss, so no kernel may hide one."""
    x = torch.randn(5, 40, device=device)
    x[1, 7], x[2, 9], x[3, 9] = torch.nan, torch.inf, -torch.inf
    assert kernels.rms_norm(x, x[0], 1e-5, 0)[1].isnan().all()
    targets = torch.tensor([0, 0, 0, 0, 40], device=device)
    log_probs, *_ = kernels.read_logits(x, targets, 1, entropy=False, grad_dtype=None)
    assert log_probs.isnan().tolist() == [False, True, True, False, True]


def test_what_the_kernels_cannot_take_is_left_to_torch(kernels, device):
    x, weight = torch.randn(2, 4, 3, 8, device=device), torch.randn(8, device=device)
    wide = torch.ones(rms_norm.WIDEST + 1, device=device)
    for wrong in [(x[:0], weight), (x.double(), weight.double()), (x.half(), weight), (x, weight[:4]), (wide, wide)]:
        assert kernels.rms_norm(*wrong, 1e-5, 0) is None
    assert kernels.add_rms_norm(x, x[:1], weight, 1e-5, 0) is None
    assert kernels.rotate_both(x, x, x[:, 0], x[:, 0]) is None
    assert kernels.rotate_both(x[:1], x[:1], x[:1, 0, :, :4], x[:1, 0, :, :4]) is None
    gate, up = x[0, 0], x[0, 1].T.contiguous().T
    torch.testing.assert_close(kernels.gate(gate, up, "silu"), F.silu(gate) * up)
    assert kernels.linear(x[:0], gate, None).shape == (0, 4, 3, 3)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_all_pass_their_trials(kernels, device, half, caplog):
    assert (layer_trials.tried_layers(device, half), caplog.messages) == (kernels, [])


def spoil(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: right(*change(*args), **kwargs))


FAULTS = {
    "has_matmul": (torch, "addmm", lambda total, *factors: (torch.zeros_like(total), *factors)),
    "has_loss": (cross_entropy, "read_logits", lambda *args: (*args[:3], None, *args[4:])),
    "has_gate": (gated_activation, "gate_backward", lambda *args: (*args[:4], args[5], args[4])),
    "has_norm": (rms_norm._Norm, "backward", lambda ctx, by_out, *_: (ctx, by_out)),
    "has_rope": (rope._Rotation, "backward", lambda ctx, query, key: (ctx, query, key.flip(2))),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_broken_kernel_is_dropped_with_a_notice(kernels, device, switch, monkeypatch, caplog):
    monkeypatch.setattr(layer_trials, "_TRIALS", [trial for trial in layer_trials._TRIALS if trial[0] == switch])
    spoil(monkeypatch, *FAULTS[switch])
    assert not getattr(layer_trials.tried_layers(device, torch.float16), switch)
    assert len(caplog.messages) == 1 and "off the reference" in caplog.messages[0]


# Qwen2.5 0.5B, and the widest of Llama 3.1 70B and Gemma 2.
SHAPES = [(896, 4864, 14, 2, 64, 151936, "silu", None), (8192, 28672, 64, 8, 128, 256000, "gelu_tanh", 30.0)]


def run_layers(rows, hidden, inner, heads, key_heads, head_dim, vocabulary, activation, soft_cap):
    def new(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    kernels, angles = all_on("cpu"), new(1, rows, head_dim).detach()
    query, key = (new(1, rows, count, head_dim).transpose(1, 2) for count in (heads, key_heads))
    outputs = [
        *kernels.add_rms_norm(new(1, rows, hidden), new(1, rows, hidden), new(hidden), 1e-6, 0),
        *kernels.rotate_both(kernels.rms_norm(query, new(head_dim), 1e-6, 1), key, angles, angles),
    ]
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    kernels.gate(new(rows, inner), new(rows, inner), activation)
    kernels.gate_backward(new(rows, inner), new(rows, inner), activation, *(new(rows, inner) for _ in range(3)))
    targets = torch.zeros(2 * rows, dtype=torch.int64)[rows:]
    kernels.read_logits(new(rows, vocabulary), targets, 1, soft_cap, entropy=bool(soft_cap), grad_dtype=torch.bfloat16)


@pytest.mark.parametrize("shapes", SHAPES, ids=["small", "large"])
def test_each_kernel_compiles_once_for_all_row_lengths(compiled, shapes):
    for rows in (1, 16, 37):
        run_layers(rows, *shapes)
    assert len(compiled) == 9
