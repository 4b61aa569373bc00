"""The interface between a recipe and the harness: `Algorithm` describes the recipe, and `Setup` is what it is given."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from torch import nn

from instep.data.chat.render import RowFormat
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prepare import Prepared
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.optim.adamw import OPTIMIZERS, AdamW
from instep.engine.precision import choose_precision
from instep.lm.building import ModelSpec, build_model
from instep.lm.memory.layout import Layout
from instep.lm.memory.sizes import ModelSizes
from instep.lm.model import LanguageModel, make_language_model
from instep.recipes.config import RecipeConfig, naming_eval_reward
from instep.rl.rewards.sources import reward_models
from instep.rl.tool_use.agent import Agent
from instep.training.loop import Recipe
from instep.training.run.folder import RunFolder

Config = TypeVar("Config", bound=RecipeConfig)


@dataclass
class Setup(Generic[Config]):
    """The config, data and models that a recipe is made from.

    A recipe is made before any checkpoint is loaded, so `policy` is then the model as the run found it.
    """

    config: Config
    """The run's settings, with their defaults resolved."""
    world: World
    tokenizer: ChatTokenizer
    data: Prepared
    spec: ModelSpec
    layout: Layout
    run: RunFolder | None = None
    """The run's folder. None where a saved model is only evaluated, with the policy frozen."""
    identity: str = ""
    """A digest of all that defines the run but its length."""
    planned_rows: Callable[[], np.ndarray] = lambda: np.empty(0, np.int64)
    """The training rows that the run will draw, each once."""
    open_folder: Callable[[], object] = lambda: None
    """Starts the run's folder. A recipe that writes while it is made calls this first; until then, an error leaves
    the folder as it was."""
    steps: range = range(0)
    """The run's own steps, counted from 1. A branch's begin after its origin."""
    reference: LanguageModel | None = None
    """The reference model, given only where a saved model is evaluated."""
    models: list[LanguageModel] = field(default_factory=list)
    """Every model that is loaded, the policy first."""
    agent: Agent | None = None
    """What plays episodes, where the settings have tools or an environment."""

    @property
    def policy(self) -> LanguageModel:
        """The model that the run trains and exports. In `reward`, that is the reward model."""
        return self.models[0]

    def add_model(self, spec: ModelSpec, *, lr: float | None = None, layout: Layout | None = None) -> LanguageModel:
        """Load a model in the run's precision, and by default in its layout. It trains if it has a learning rate."""
        config = self.config
        merged = DTYPES[choose_precision(self.world, config.precision) if lr is None else "fp32"]
        language_model = make_language_model(
            build_model(spec, "auto", merged=merged, device=self.world.device, world=self.world),
            None if lr is None else partial(_adamw, config, self.world, lr),
            self.world,
            precision=config.precision,
            micro_tokens=config.micro_tokens,
            max_grad_norm=config.max_grad_norm,
            layout=layout or self.layout,
            moments_in_8_bits=config.optimizer == "adamw-8bit",
            aux_loss_coef=0.0 if self.models else config.router_aux_loss_coef,  # only the policy's
            images=self.tokenizer.images,
            image_tokens=self.data.image_tokens,
            train_vision=spec.train_vision,
        )
        self.models.append(language_model)
        return language_model


@dataclass(frozen=True, kw_only=True)
class Algorithm(Generic[Config]):
    """A recipe's description, which is all that the harness knows of it. A recipe's file ends in one: `ALGORITHM`."""

    command: str
    """Its name in the registry."""
    method: str
    """The words that follow "trained by" in a model card."""
    make: Callable[[Setup[Config]], Recipe]
    evaluation_metrics: Sequence[str]
    """The metrics that --keep-best may watch."""
    measures_sources: bool = False
    """Whether it also gives each source's held-out loss, with `losses_by_source`."""
    takes_images: bool = False
    """Whether its rows may hold images. All models that read them must then have the policy's processor."""
    row_format: RowFormat = "sft"
    reference: Literal["none", "optional", "required"] = "none"
    """Whether its held-out metrics compare the model with the one that it began as."""
    head: Literal["lm", "score"] = "lm"
    lr_times_hidden_size: float = 0.06
    """The default learning rate times the hidden size. The best one falls roughly in proportion to that size."""
    former_lr_times_hidden_size: tuple[float, ...] = ()
    """The defaults of earlier releases, with which their runs go on."""
    rows_per_step: Callable[[Config], int] = lambda config: config.batch_size
    """How many rows of the data a step draws."""
    contents: Callable[[Config], Mapping[str, str]] = lambda config: {}
    """A digest for each further setting that names files. It is asked before any model loads, so it may refuse them."""
    needs: Callable[[Config, ModelSpec], Sequence[ModelSizes]] = lambda config, spec: [ModelSizes.of(spec)]
    """All models that the recipe will hold, the policy first, for the memory planner."""
    before_models: Callable[[Setup[Config]], AbstractContextManager[object]] = lambda setup: nullcontext()
    """Entered before any model loads, and left after the recipe. A process forked later would keep the weights."""
    frozen: Callable[[Config], Sequence[ModelSizes]] = lambda config: []
    """Further models that run inside the policy's micro-batches, in training and in `instep eval`."""
    varies: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """The fields above that some settings change, with their values."""

    def under(self, config: Config) -> "Algorithm[Config]":
        """The description that holds for these settings."""
        return replace(self, **self.varies(config))

    def sizes(self, config: Config, spec: ModelSpec) -> list[ModelSizes]:
        """Its `needs`, with the run's optimizer and loss."""
        in_8_bits, frozen = config.optimizer == "adamw-8bit", self.frozen(config)
        # Only the plain cross-entropy does without. A teacher's head and states take the room of those gradients.
        keeps = self.row_format != "sft" or bool(frozen) or getattr(config, "loss", None) is not None
        policy, *others = self.needs(config, spec)
        policy = replace(policy, samples=policy.samples or self.row_format == "prompts")
        needs = with_eval_reward(config, [policy, *others, *frozen])
        return [replace(need, moments_in_8_bits=in_8_bits, keeps_logit_gradients=keeps) for need in needs]


def with_eval_reward(config: RecipeConfig, needs: Sequence[ModelSizes]) -> Sequence[ModelSizes]:
    """The models' needs, the policy's first, with what --eval-reward adds: a KV cache, and any reward models."""
    if (rewards := config.eval_rewards()) is None:
        return needs
    with naming_eval_reward():
        scorers = [ModelSpec.of_saved(source, "score") for source in reward_models(rewards)]
    return [replace(needs[0], samples=True), *needs[1:], *(ModelSizes.of(one, trains=False) for one in scorers)]


def _adamw(config: RecipeConfig, world: World, lr: float, parameters: list[nn.Parameter]) -> AdamW:
    """AdamW with weight decay on matrices only, and not on biases and norms."""
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return OPTIMIZERS[config.optimizer](groups, world.accelerator, lr=lr, betas=(config.betas[0], config.betas[1]))
