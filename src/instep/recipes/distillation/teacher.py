"""The teacher of a distillation: a frozen model that reads the student's own tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from instep.data.chat.tokenizer import ChatTokenizer, open_tokenizer
from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.rank_zero import on_rank_zero
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.lm.fingerprint import fingerprint
from instep.lm.forward.divergence import Predictions
from instep.lm.hf.loading import load_config
from instep.lm.memory.sizes import ModelSizes
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.recipes.config import DistillConfig
from instep.recipes.harness.algorithm import Setup
from instep.text import counted, printable


class Teacher:
    """The teacher's model, in a layout of its own.

    It runs at the start of each of the student's micro-batches, and leaves only its last hidden states. So nothing of
    the size of a global batch is kept or sent.
    """

    def __init__(self, setup: Setup[DistillConfig]) -> None:
        config, self._student = setup.config, setup.policy
        source = on_rank_zero(setup.world, partial(find_model, config.teacher))
        on_rank_zero(setup.world, partial(_check_tokenizer, source, setup.tokenizer, config))
        own = self._student.model.get_input_embeddings().num_embeddings
        shared = min(own, load_config(source).get_text_config().vocab_size)
        # The student can also sample an id that only pads its embedding out.
        spec = replace(ModelSpec.of_saved(source), vocabulary=own if config.samples and own > shared else 0)
        layout = replace(setup.layout, context_parallel=self._student.forward.context_parallel)
        self.lm = setup.add_model(spec, layout=layout.with_strategy(config.teacher_strategy))
        if source.base:  # An adapter has its base's config, which lacks the tokens that were added with it.
            held = self.lm.model.get_input_embeddings().num_embeddings
            shared = max(shared, min(own, held, len(setup.tokenizer.tokenizer)))
        self.vocabulary: int = shared
        """The tokens that both models have logits for."""

    @contextmanager
    def teaching(self) -> Iterator[Callable[[Sequence[TokenSequence]], Predictions]]:
        """Gives a function for use in the student's micro-batches: the teacher's predictions of the trained tokens."""
        forward, is_sharded = self.lm.forward, self.lm.engine.strategy == "shard"

        def predict(sequences: Sequence[TokenSequence], model: Any) -> Predictions:
            predictions = forward.predictions(model, forward.load(sequences))
            return predictions.with_copied_head() if is_sharded else predictions

        with self.lm.engine.lent_to(self._student.engine) as run:
            yield lambda sequences: run(partial(predict, sequences), sum(len(each.ids) for each in sequences))


def teacher_sizes(config: DistillConfig) -> list[ModelSizes]:
    sizes = ModelSizes.of(ModelSpec.of_saved(find_model(config.teacher)), trains=False)
    return [replace(sizes, strategy=config.teacher_strategy)]


def teacher_contents(config: DistillConfig) -> dict[str, str]:
    """The teacher's digest, which is part of what defines the run."""
    source = find_model(config.teacher)
    if source.lies_in(Path(config.out).expanduser()):
        raise InputError(f"--teacher {source.name} lies in --out, where the run would replace it. Name another --out.")
    is_student = Path(source.location).resolve() == Path(find_model(config.model).location).resolve()
    if is_student and not (config.sft_weight or config.quantize):
        raise InputError("--teacher is the same model as --model, which has nothing to learn from it. Name another.")
    return {"teacher": fingerprint(source)}


def _check_tokenizer(source: ModelSource, student: ChatTokenizer, config: DistillConfig) -> None:
    own = open_tokenizer(
        source, system_prompt=config.system_prompt, template_args=config.template_args, date=student.date
    )
    theirs, ours = own.tokenizer.get_vocab(), student.tokenizer.get_vocab()
    if differing := {token for token, _ in theirs.items() ^ ours.items()}:
        token = min(differing, key=lambda token: (ours.get(token, theirs.get(token)), token not in ours))
        there, here = (f"id {ids[token]}" if token in ids else "missing" for ids in (theirs, ours))
        raise InputError(
            f"--teacher {source.name} has another vocabulary than {config.model}, so their predictions can't be "
            f"compared. They differ in {counted(len(differing), 'token')}: {printable(repr(token))} is {there} in the "
            f"teacher and {here} in the student. Take a teacher with the student's tokenizer, or let this one answer "
            "your prompts with `instep generate`, and train on its replies with `instep sft`."
        )
    if own.position_limit and own.position_limit < student.max_length:
        raise InputError(
            f"--teacher {source.name} has only {own.position_limit:,} positions, and a row may have "
            f"{student.max_length:,} tokens. Pass --max-length {own.position_limit}."
        )
    if own.own_template and _greeting(own) != _greeting(student):
        notice(
            "The teacher reads rows in the student's chat template, which differs from its own, and may predict them "
            "badly. To train with the teacher's, pass it as --chat-template."
        )


def _greeting(tokenizer: ChatTokenizer) -> list[int] | None:
    try:
        return tokenizer.encode_prompt([{"role": "user", "content": "Hello"}])
    except InputError:
        return None
