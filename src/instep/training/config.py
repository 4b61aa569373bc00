"""The settings that every training command has. Quick to import, since the help needs them.

A field's docstring is its flag's help. A setting defines the run, so that a resume refuses another value, unless it
belongs to `FolderConfig` or `HardwareConfig` or its field's metadata is `FREE` or `ENDING`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from instep.config.checks import above_zero, at_least, require
from instep.errors import InputError
from instep.files import require_utf8
from instep.units import parse_bytes

FREE = {"role": "may change when the run resumes"}
ENDING = {"role": "may change when the run resumes; a finished run then redoes its stopping and export"}
SHAPING = {"role": "decides which tensors a checkpoint holds, so not even a branch can change it"}
MEMORY_SETTINGS = (
    "context_parallel",
    "offload",
    "activation_checkpointing",
    "offload_activations",
    "micro_tokens",
    "max_memory",
)
"""The hardware settings that decide how large a micro-batch can be."""


def _not_inherited(default: Any) -> Any:
    """A setting that a branch does not take over from the run that it branches from."""
    return field(default=default, metadata={"inherited": False})


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Training."""

    steps: int | None = field(default=None, metadata={"instead_of": "epochs"})
    """How many optimizer steps to take."""
    epochs: float | None = field(default=None, metadata={"instead_of": "steps"})
    """How often to go through the data. Once, unless --steps is given."""
    batch_size: int = 16
    """The global batch: rows in a step, over all processes. Gradient accumulation over micro-batches is automatic."""
    lr: float | None = None
    """AdamW's peak learning rate. By default 0.06 divided by the model's hidden size: 1e-4 at 135M, 1.5e-5 at 8B."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: float = 0.05
    """The learning rate's warm-up, as a fraction of the run if below 1, and otherwise in steps."""
    betas: tuple[float, ...] = (0.9, 0.95)
    """AdamW's two decay rates."""
    weight_decay: float = 0.0
    """AdamW's weight decay, for matrices only."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm; 0 does not clip."""
    seed: int = 0
    """Decides the order of the rows, the held-out split and any new weights."""

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both set the length of the run. Pass one of them.")
        at_least(self, 1, "steps", "batch_size")
        at_least(self, 0, "lr", "warmup", "weight_decay", "max_grad_norm", "seed")
        above_zero(self, "epochs")
        require(self, "betas", len(self.betas) == 2 and all(0 <= b < 1 for b in self.betas), "two numbers in [0, 1)")


@dataclass(frozen=True, kw_only=True)
class FolderConfig:
    """Evaluation and saving (these may change when a run resumes)."""

    out: str = field(metadata={"inherited": False})
    """The run's folder. The same command run again resumes there."""
    eval_every: int = 100
    """Evaluate every so many steps, besides before the first and after the last; 0 for those two only."""
    save_every: int = 0
    """Save a checkpoint every so many steps; 0 leaves it to --save-minutes."""
    save_minutes: float = 15
    """Save a checkpoint when the last is this old; 0 leaves it to --save-every."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep."""
    keep_best: str | None = field(default=None, metadata=ENDING)
    """Also keep the checkpoint with the best value of this metric, such as eval_loss, and export that one."""
    patience: int | None = field(default=None, metadata=ENDING)
    """Stop once --keep-best has not improved in this many evaluations."""
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = _not_inherited(())
    """Also log the metrics to TensorBoard (in the run's folder) or to Weights & Biases."""
    start_over: bool = _not_inherited(False)
    """Delete the run that --out holds, and start again."""
    from_: str | None = _not_inherited(None)
    """Branch from another run's checkpoint, written RUN@STEP or RUN@best. Its settings become the defaults."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", str(self.out))
        require(self, "out", bool(self.out), "a folder's name")
        require_utf8(self.out)
        at_least(self, 0, "eval_every", "save_every", "save_minutes")
        at_least(self, 1, "keep_checkpoints", "patience")
        if self.patience is not None and self.keep_best is None:
            raise InputError("--patience needs a metric to watch. Add --keep-best eval_loss.")


@dataclass(frozen=True, kw_only=True)
class HardwareConfig:
    """Hardware (these decide only how long a run takes)."""

    device: str = _not_inherited("auto")
    """The kind of device. `instep doctor` lists them."""
    processes: int | None = _not_inherited(None)
    """Processes on this machine. By default one for each accelerator, or one on CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _not_inherited("auto")
    """Mixed precision for forward and backward; auto takes this chip's fastest. Master weights are always fp32."""
    strategy: Literal["auto", "replicate", "shard-optimizer", "shard"] = _not_inherited("auto")
    """What the processes shard: nothing (replicate, as in DDP), the optimizer's state (shard-optimizer, ZeRO-1), or
    the weights and gradients too (shard, FSDP / ZeRO-3). auto takes the fastest that fits."""
    context_parallel: int | None = _not_inherited(None)
    """Context parallelism: divide each row among this many processes, for rows too long for one."""
    shard_size: int | None = _not_inherited(None)
    """Hybrid sharding (HSDP): the strategy shard within groups of so many processes, such as those of a host, with
    replicas across the groups."""
    offload: bool | None = _not_inherited(None)
    """Offload the optimizer's state and the master weights to CPU memory. By default only if they don't fit."""
    activation_checkpointing: bool | None = _not_inherited(None)
    """Activation checkpointing (gradient checkpointing): recompute each layer in backward, which saves memory. By
    default only for a row that does not fit otherwise, and only in as many layers as it needs."""
    offload_activations: bool | None = _not_inherited(None)
    """Checkpoint every layer, and keep its input in CPU memory until backward, for very long rows. By default only for
    a row that does not fit with activation checkpointing."""
    micro_tokens: int | None = _not_inherited(None)
    """The most tokens in one micro-batch. By default what fills the memory. It shrinks for a while if that runs out."""
    max_memory: str | None = _not_inherited(None)
    """The device memory that one process may use, as in 3GB."""
    max_restarts: int = _not_inherited(0)
    """How often to restart from the last checkpoint after a fault."""
    timeout: float = _not_inherited(1800)
    """Seconds to wait for a rank that is alive but silent."""
    profile: bool = _not_inherited(False)
    """Write a torch profiler trace of three steps into the run's folder."""

    def __post_init__(self) -> None:
        at_least(self, 1, "processes", "shard_size", "context_parallel", "micro_tokens")
        at_least(self, 0, "max_restarts")
        above_zero(self, "timeout")
        if self.offload_activations and self.activation_checkpointing is False:
            raise InputError(
                "--offload-activations moves what activation checkpointing keeps, so it can't go with "
                "--no-activation-checkpointing. Leave one of them out."
            )
        if self.max_memory is not None:
            parse_bytes(self.max_memory)


@dataclass(frozen=True, kw_only=True)
class LoopConfig(TrainingConfig, FolderConfig, HardwareConfig):
    """The loop."""

    def __post_init__(self) -> None:
        for part in (TrainingConfig, FolderConfig, HardwareConfig):
            part.__post_init__(self)


def free_settings(config_class: Any) -> set[str]:
    """The names of the settings that don't define a run, and so may change when it resumes."""
    always_free = {setting.name for setting in (*fields(FolderConfig), *fields(HardwareConfig))}
    return always_free | {*settings_marked(config_class, FREE), *settings_marked(config_class, ENDING)}


def settings_marked(config_class: Any, mark: Mapping[str, str]) -> list[str]:
    """The names of the settings with this mark (`FREE`, `ENDING` or `SHAPING`), whatever other metadata they have."""
    return [setting.name for setting in fields(config_class) if setting.metadata.get("role") == mark["role"]]
