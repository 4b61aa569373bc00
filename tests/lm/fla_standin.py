"""A stand-in for flash-linear-attention, with its signatures. It runs the recurrence a token at a time."""

import sys
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from pytest import MonkeyPatch


def by_token(q, k, v, g, beta, scale, initial_state, cu_seqlens):
    """Without `beta` there is no delta rule. Gives the outputs and each sequence's last state."""
    assert len(q) == 1 and q.shape[2] == v.shape[2] and cu_seqlens[-1] == q.shape[1]
    assert initial_state is None or len(initial_state) == len(cu_seqlens) - 1
    q, k, values, decay = q[0].float(), k[0].float(), v[0].float(), g[0].float().exp().view(*g.shape[1:3], -1, 1)
    outputs, states = [], []
    for number, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = q.new_zeros(*k.shape[1:], v.shape[3]) if initial_state is None else initial_state[number]
        for at in range(start, end):
            state, value = state * decay[at], values[at, :, None]
            if beta is not None:
                value = beta[0, at, :, None, None] * (value - k[at, :, None] @ state)
            state = state + k[at, :, :, None] * value
            outputs.append(scale * (q[at, :, None] @ state)[:, 0])
        states.append(state)
    return torch.stack(outputs)[None].to(v.dtype), torch.stack(states)


@contextmanager
def standing_in_for_fla(*, ignores_bounds=False):
    """Yields a count of the calls of each kernel."""
    calls = Counter()

    def run(name, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu):
        assert q.dtype == k.dtype == v.dtype != torch.float32 and cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
        assert g.dim() == (4 if name == "kda" else 3)
        calls[name] += 1
        output, states = by_token(q, k, v, g, beta, scale, initial_state, cu_seqlens)
        if ignores_bounds:
            output, _ = by_token(q, k, v, g, beta, scale, None, cu_seqlens[[0, -1]])
        return output, states if output_final_state else None

    def delta_rule(name):
        def chunk(
            q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
            *, cu_seqlens=None, cu_seqlens_cpu=None,
        ):  # fmt: skip
            if use_qk_l2norm_in_kernel:
                q, k = (F.normalize(each.float(), dim=-1).to(each.dtype) for each in (q, k))
            return run(name, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu)

        return chunk

    def chunk_simple_gla(
        q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False,
        *, cu_seqlens=None, cu_seqlens_cpu=None,
    ):  # fmt: skip
        return run("simple_gla", q, k, v, g, None, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu)

    kernels = {"gated_delta_rule": delta_rule("gated_delta_rule"), "kda": delta_rule("kda")}
    kernels["simple_gla"] = chunk_simple_gla
    modules = {f"fla.ops.{name}": SimpleNamespace(**{f"chunk_{name}": kernel}) for name, kernel in kernels.items()}
    with MonkeyPatch.context() as patch:
        for name, module in (modules | {"fla": SimpleNamespace()}).items():
            patch.setitem(sys.modules, name, module)
        yield calls
