"""The KL divergence between two models' next-token distributions, with its gradient, a chunk of logits at a time."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from instep.lm.forward.chunked_head import ChunkedHead, LogitLoss

READINGS = ("loss", "forward_kl", "reverse_kl", "cross_entropy")
"""What `Divergence` measures of each token."""

_PIECES = 8
"""Of a chunk. Comparing two distributions takes several copies of them."""
_LOWEST_LOGIT = -1e4
"""In place of the -inf with which some models rule a token out. A difference of those would be NaN."""


@dataclass(frozen=True)
class OwnLogits:
    """Stands in for the `ChunkedHead` of a model whose head can't be chunked. Its states are the model's logits."""

    chunk: int

    def logits(self, states: Tensor) -> Tensor:
        return states.float().clamp(min=_LOWEST_LOGIT)

    def loss_of(self, states: Tensor, weights: Tensor, loss: LogitLoss) -> Tensor:
        terms = []
        for start in range(0, len(states), self.chunk):
            span = slice(start, start + self.chunk)
            logits = self.logits(states[span])
            losses = loss(gradients := logits.detach().clone(), span, logits.requires_grad)
            terms.append((losses + ((logits - logits.detach()) * gradients).sum(1)) * weights[span])
        return torch.cat(terms).sum()


@dataclass(frozen=True)
class Predictions:
    """A model's next-token distributions at some positions, held as the states that its head makes logits of."""

    states: Tensor
    """(tokens, hidden_size)"""
    head: ChunkedHead | OwnLogits

    def with_copied_head(self) -> "Predictions":
        """The same, for use after sharded weights have been freed."""
        if isinstance(self.head, OwnLogits):
            return self
        copies = {name: part.clone() for name, part in vars(self.head.parts).items() if part is not None}
        return replace(self, head=replace(self.head, parts=replace(self.head.parts, **copies)))


@dataclass(frozen=True)
class Divergence:
    """The loss of distillation. With p the teacher's distribution and q the student's, both at the temperature T:

    loss = T^2 ((1 - reverse_share) KL(p || q) + reverse_share KL(q || p)) - sft_weight log q(target, at T = 1)

    The factor T^2 keeps the gradient's size as T changes (Hinton et al. 2015).
    """

    vocabulary: int
    """The logits that both models have. Any further ones only pad an embedding, and are no part of p and q."""
    reverse_share: float = 0.0
    temperature: float = 1.0
    sft_weight: float = 0.0

    def __call__(
        self, student: Predictions, teacher: Predictions, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the losses; and each token's weighted `READINGS`, (tokens, 4), without a gradient."""
        readings = []

        def loss(logits: Tensor, span: slice, with_gradients: bool) -> Tensor:
            tensors = logits, teacher.head.logits(teacher.states[span]), targets[span]
            pieces = zip(*(tensor.chunk(_PIECES) for tensor in tensors), strict=True)
            readings.append(torch.cat([self._compare(q, p, ids, with_gradients) for q, p, ids in pieces]))
            return readings[-1][:, 0]

        head = replace(student.head, chunk=student.head.chunk // 2)  # the teacher's logits take the other half
        return head.loss_of(student.states, weights, loss), torch.cat(readings) * weights[:, None]

    def _compare(self, logits: Tensor, teacher_logits: Tensor, targets: Tensor, with_gradients: bool) -> Tensor:
        """The readings of some tokens. If asked, `logits` is overwritten with the loss's gradient by them."""
        size, share, temperature = self.vocabulary, self.reverse_share, self.temperature

        def softened(some: Tensor) -> Tensor:
            return (some[:, :size] if temperature == 1 else some[:, :size] / temperature).log_softmax(1)

        log_probs = logits.log_softmax(1)
        cross_entropy = -log_probs.gather(1, targets[:, None])[:, 0]
        log_q = log_probs if temperature == 1 and logits.shape[1] == size else softened(logits)
        log_p = softened(teacher_logits)
        log_ratios = log_q - log_p
        q, p = log_q.exp(), log_p.exp_()
        forward, reverse = -(p * log_ratios).sum(1), (q * log_ratios).sum(1)
        if with_gradients:
            if self.sft_weight:
                torch.exp(log_probs, out=logits).scatter_(1, targets[:, None], (-cross_entropy).expm1()[:, None])
                logits.mul_(self.sft_weight)
            else:
                logits.zero_()
            if share:
                logits[:, :size].addcmul_(q, log_ratios.sub_(reverse[:, None]), value=temperature * share)
            if share < 1:
                logits[:, :size].add_(q.sub_(p), alpha=temperature * (1 - share))
        losses = temperature**2 * ((1 - share) * forward + share * reverse) + self.sft_weight * cross_entropy
        return torch.stack([losses, forward, reverse, cross_entropy], 1)
