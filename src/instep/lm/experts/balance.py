"""A mixture's training step: the load on its experts, and the load-balancing loss (Fedus et al. 2021).

    aux_loss = experts * sum over experts of (the share of tokens that chose it) * (its mean probability)

Both factors are over all layers and the whole global batch. Their product is no sum over micro-batches, so a pass
without gradients finds the shares first. Given those, the loss is a sum over tokens like any other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.engine.engine import Engine
from instep.engine.microbatch.loss_sums import Counts, ItemWeight, LossResult, Totals, named_sums, trained_names
from instep.engine.microbatch.tasks import Load
from instep.engine.report import StepReport
from instep.lm.experts.routers import Routers

_CHOSEN = "chosen experts"
_Loss = Callable[[Any, Any], LossResult]


class MixtureEngine(Engine):
    """An engine whose steps report `expert_load` and `idle_experts`, and with a coefficient also train `aux_loss`."""

    def __init__(self, routers: Routers, aux_loss_coef: float, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._routers, self._aux_loss_coef = routers, aux_loss_coef

    def step(
        self,
        items: Sequence[Any],
        loss: _Loss,
        *,
        weight: ItemWeight | Mapping[str, ItemWeight] | None = None,
        cost: ItemWeight | None = None,
        load: Load | None = None,
    ) -> StepReport:
        retries_before, slopes, metrics = self.retries, None, {}
        if self._aux_loss_coef and len(items):
            slopes, metrics["aux_loss"] = self._aux_loss(items, loss, cost, load)
        watched = partial(self._watched, loss, slopes, Totals(items, weight))
        report = super().step(items, watched, weight=weight, cost=cost, load=load)
        own = dict(report.metrics)
        metrics |= _load_metrics(np.asarray(own.pop(_CHOSEN, 0)))
        total = report.loss + self._aux_loss_coef * metrics.get("aux_loss", 0)
        return replace(report, loss=total, metrics=own | metrics, retries=self.retries - retries_before)

    def _aux_loss(
        self, items: Sequence[Any], loss: _Loss, cost: ItemWeight | None, load: Load | None
    ) -> tuple[Tensor, float]:
        """What one token's probability of each expert adds to the loss, on the device, and the loss."""

        def sums(model: Any, chosen: list[Any]) -> list[Any]:
            with self._routers.recording(self.world.device) as record:
                loss(model, load(chosen) if load else chosen)
            own = torch.cat([record.chosen.sum(0), record.probabilities(), record.tokens[None]])
            return [self._over_row(own), *[None] * (len(chosen) - 1)]

        total = torch.stack([each for each in self.map(items, sums, cost=cost) if each is not None]).double().sum(0)
        (chosen, probabilities), tokens = total[:-1].chunk(2), total[-1].clamp(min=1)
        slopes = len(chosen) * chosen / tokens**2
        return self.world.accelerator.send(slopes.float(), self.world.device), float(slopes @ probabilities)

    def _watched(self, loss: _Loss, slopes: Tensor | None, totals: Totals, model: Any, micro_batch: Any) -> LossResult:
        with self._routers.recording(self.world.device) as record:
            sums = named_sums(loss(model, micro_batch))
        name = max(trained_names(sums), key=totals.factor)
        if slopes is not None and totals.factor(name):
            # Only its gradient joins the sum, and undoes what the engine will divide that by.
            own = (slopes * record.probabilities()).sum()
            scale = self._aux_loss_coef * self.context_group.size / totals.factor(name)
            sums[name] = sums[name] + scale * (own - own.detach())
        return sums | {_CHOSEN: Counts(self._over_row(record.chosen))}

    def _over_row(self, own: Tensor) -> Tensor:
        """The sum over the ranks that divide a row."""
        if self.context_group.size > 1:
            self.context_group.all_reduce(own)
        return own


def _load_metrics(chosen: np.ndarray) -> dict[str, float]:
    """chosen: (layers, experts), in proportion to the tokens that each expert got."""
    if not chosen.any():
        return {}
    chosen = chosen[chosen.any(1)]
    return {"expert_load": float((chosen.max(1) / chosen.mean(1)).mean()), "idle_experts": float((chosen == 0).mean())}
