"""`instep score`: a reward model's scores for replies or pairs."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from instep.config import parser
from instep.console.streams import printing_results
from instep.data.config import DataConfig, check_template_args
from instep.errors import InputError
from instep.jobs.command import run_on_ranks
from instep.text import counted, printable
from instep.workflows.inference_hardware import InferenceHardware
from instep.workflows.rescue import rescue

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.rl.rewards.model import RewardModel


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(InferenceHardware):
    """Score replies to a prompt, or a file of pairs, with a reward model."""

    model: str
    """A run of `instep reward`, or a sequence-classification model with one output."""
    prompt: str | None = None
    """The user's message."""
    reply: tuple[str, ...] = ()
    """One or more replies to it."""
    data: tuple[str, ...] = ()
    """Files of pairs, in place of --prompt and --reply."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the fields are, if their names are the file's own, as in: chosen=good rejected=bad"""
    encoding: str | None = None
    """The encoding of text files, such as cp1251 or shift_jis. By default Unicode and Windows-1252 are detected."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows instead of stopping at the first."""
    max_length: int | None = None
    """The most tokens on a side of a pair. By default 2048, or the model's own limit if that is lower."""
    system_prompt: str | None = None
    """A system turn for the conversations that have none. By default the one that the model was trained with."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, on top of those that the run trained with, as in: enable_thinking=false"""
    json: bool = False
    """Print one JSON object for each reply or pair."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_template_args(self.template_args)
        if self.data and (self.prompt is not None or self.reply):
            raise InputError("--data holds its own prompts and replies. Leave --prompt and --reply out.")
        if not self.data and (self.prompt is None or not self.reply):
            raise InputError("instep score needs --prompt and --reply, or a file of pairs with --data.")


def main(argv: list[str]) -> int:
    config = parser.parse(ScoreConfig, argv, command="score", positional=("model",))

    def job(world: "World") -> None:
        from instep.rl.rewards.model import RewardModel

        model = RewardModel.open(config.model, world, precision=config.precision, micro_tokens=config.micro_tokens)
        model = model.prompted_with(config.system_prompt, config.template_args)
        lines = _pair_lines(model, config) if config.data else _reply_lines(model, config)
        text = "".join(f"{line}\n" for line in lines)
        if world.rank == 0:
            with printing_results(lambda: rescue(text, "scores", ".jsonl" if config.json else ".txt")):
                print(text, end="")

    return run_on_ranks(job, device=config.device, processes=config.processes, max_memory=config.max_memory)


def _reply_lines(model: "RewardModel", config: ScoreConfig) -> Iterator[str]:
    from instep.workflows.score import score_replies

    scores = score_replies(model, config.prompt or "", config.reply)
    for reply, score in zip(config.reply, scores, strict=True):
        shown = printable(" ".join(reply.split()))
        yield json.dumps({"reply": reply, "score": score}) if config.json else f"{score:9.4f}  {shown}"


def _pair_lines(model: "RewardModel", config: ScoreConfig) -> Iterator[str]:
    from instep.workflows.score import score_pairs

    names = ("model", "data", "columns", "encoding", "skip_bad_rows", "max_length")
    scored = score_pairs(model, DataConfig(**{name: getattr(config, name) for name in names}, eval_share=0))
    if config.json:
        yield from (json.dumps(asdict(pair)) for pair in scored.pairs)
        return
    yield f"{'chosen':>9} {'rejected':>9}"
    yield from (f"{pair.chosen:9.4f} {pair.rejected:9.4f}  {printable(pair.origin)}" for pair in scored.pairs)
    yield (
        f"Of {counted(len(scored.pairs), 'pair')}, the chosen side wins {scored.accuracy:.1%}, by {scored.margin:.4f} "
        f"on average. Preferring the longer reply gets {scored.longer_wins:.1%}."
    )
