"""Stand-ins for the flash libraries, with their parameters in their order, doing what their documentation promises."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch


def segments(q, k, v, *, layout, scale, causal, left, right, cap):
    """Each segment's scores (heads, queries, keys) and values. Its queries are aligned with the end of its keys."""
    query_bounds, key_bounds, *longest = layout
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert longest == [query_bounds.diff().max(), key_bounds.diff().max()]
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1).split(key_bounds.diff().tolist()) for each in (k, v))
    for queries, keys, values in zip(q.split(query_bounds.diff().tolist()), k, v, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        hidden = (ahead > (0 if causal else torch.inf if right == -1 else right)) | ((ahead < -left) & (left != -1))
        yield scores.masked_fill(hidden, -torch.inf), values


def forward(q, k, v, **settings):
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.stride(2) == k.stride(2) == v.stride(2) == 1
    scored = list(segments(q.float(), k.float(), v.float(), **settings))
    out = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(2), values) for scores, values in scored])
    return out.to(q.dtype), torch.cat([scores.logsumexp(2) for scores, _ in scored], 1)


def backward(dout, q, k, v, out, lse, **settings):
    """Like a real kernel, it takes the weights' normalisation from `lse` and their mean gradient from `out`."""
    assert lse.is_contiguous() and lse.shape == (q.shape[1], len(q))
    leaves = [each.detach().float().requires_grad_() for each in (q, k, v)]
    means, lengths = (dout.float() * out).sum(2).T, settings["layout"][0].diff().tolist()
    with torch.enable_grad():
        total = 0
        rest = dout.float().split(lengths), lse.split(lengths, 1), means.split(lengths, 1)
        for (scores, values), upstream, log_sum, mean in zip(segments(*leaves, **settings), *rest, strict=True):
            by_weights = torch.einsum("qhd,khd->hqk", upstream, values) - mean[:, :, None]
            total = total + ((scores - log_sum[:, :, None]).exp() * by_weights).sum()
    return [each.to(q.dtype) for each in torch.autograd.grad(total, leaves)]


def settings(layout, scale, causal, window, cap=0.0):
    return {"layout": layout, "scale": scale, "causal": causal, "left": window[0], "right": window[1], "cap": cap}


def fill(results, gradients):
    for result, gradient in zip(results, gradients, strict=True):
        result.copy_(gradient)


def nones_as_unlimited(window):
    assert -1 not in window
    return [-1 if side is None else side for side in window]


# fmt: off
def forward_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
              causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
              return_attn_probs=False, block_table=None):
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = forward(q, k, v, **settings(layout, softmax_scale, causal, window_size, softcap))
    return (out, lse, None) if return_attn_probs else out


def backward_2(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
               dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
               deterministic, rng_state=None, zero_tensors=False):
    assert deterministic and not dropout_p
    layout, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    own = settings(layout, softmax_scale, causal, window, softcap)
    fill((dq, dk, dv), backward(dout, q, k, v, out, softmax_lse, **own))


def forward_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
              softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
              window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
              sm_margin=0, return_attn_probs=False):
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = forward(q, k, v, **settings(layout, softmax_scale, causal, window_size, softcap))
    return (out, lse) if return_attn_probs else out


def backward_3(dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
               max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
               window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False, sm_margin=0):
    assert deterministic and sequed_q is sequed_k is None
    layout, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    own = settings(layout, softmax_scale, is_causal, window, softcap)
    fill((dq, dk, dv), backward(dout, q, k, v, out, softmax_lse, **own))


def forward_4(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, *,
              softmax_scale=None, causal=False, window_size=(None, None), softcap=0.0, return_lse=False):
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = forward(q, k, v, **settings(layout, softmax_scale, causal, nones_as_unlimited(window_size), softcap))
    return out, lse if return_lse else None


def backward_4(q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
               window_size_right=None, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
               deterministic=False):
    assert deterministic
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = nones_as_unlimited((window_size_left, window_size_right))
    return backward(dout, q, k, v, out, lse, **settings(layout, softmax_scale, causal, window, softcap))
# fmt: on


def by_schema(operator, function):
    """A stand-in that takes what torch's own schema for the operator does, and passes it on by name."""
    parameters = operator.default._schema.arguments

    def call(*given, **keywords):
        assert len(given) == sum(not each.kwarg_only for each in parameters)
        assert set(keywords) <= {each.name for each in parameters if each.kwarg_only}
        own = SimpleNamespace(**dict(zip((each.name for each in parameters), given, strict=False)), **keywords)
        assert not own.dropout_p
        layout, window = (
            (own.cum_seq_q, own.cum_seq_k, own.max_q, own.max_k),
            (own.window_size_left, own.window_size_right),
        )
        return function(own, settings(layout, own.scale, own.is_causal, window))

    return patch.object(torch.ops.aten, operator.__name__, call)


def forward_of_torch(own, settings):
    return *forward(own.query, own.key, own.value, **settings), None, None, None


def backward_of_torch(own, settings):
    assert torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    return backward(own.grad_out, own.query, own.key, own.value, own.out, own.logsumexp, **settings)


@contextmanager
def libraries():
    """Inside, all four are there."""
    modules = {
        "flash_attn.flash_attn_interface": {
            "flash_attn_varlen_func": forward_2,
            "_flash_attn_varlen_backward": backward_2,
        },
        "flash_attn_interface": {"flash_attn_varlen_func": forward_3, "_flash_attn_backward": backward_3},
        "flash_attn.cute.interface": {"flash_attn_varlen_func": forward_4, "_flash_attn_bwd": backward_4},
    }
    sys.modules.update({name: SimpleNamespace(**functions) for name, functions in modules.items()})
    try:
        with (
            by_schema(torch.ops.aten._flash_attention_forward, forward_of_torch),
            by_schema(torch.ops.aten._flash_attention_backward, backward_of_torch),
        ):
            yield
    finally:
        for name in modules:
            del sys.modules[name]
