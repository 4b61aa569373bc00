"""A verification from start to finish: ask the server, score its replies, and give the verdict."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.notices import notice
from instep.recipes.harness.model_spec import unchanged_source
from instep.text import counted
from instep.training.run.folder import record_behind
from instep.workflows.chat_model import ChatModel
from instep.workflows.verify import diagnosis
from instep.workflows.verify.client import Answer, Client, RefusalError
from instep.workflows.verify.config import VerifyConfig
from instep.workflows.verify.diagnosis import Comparison, Fault, log_prob_error
from instep.workflows.verify.probes import Probe, choose_probes
from instep.workflows.verify.reference import Reference

_EXACT = 1e-3
"""A mean error below this is fp32's or fp16's, and needs no further explanation."""
_TIE = 4
"""Rounding may swap two tokens whose log-probabilities are this many tolerances apart."""
_CLEARLY_CLOSER = 0.7


@dataclass
class Verdict:
    """What was found by each check, and the faults. With none, the server answers as the model does."""

    checks: dict[str, str] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    log_prob_error: float | None = None


@dataclass
class _Evidence:
    """All that the server said."""

    chats: list[tuple[Probe, Answer]] = field(default_factory=list)
    completions: list[tuple[Probe, Answer]] = field(default_factory=list)
    """Replies to training's own tokens. They are asked for only if the server does not show its prompts."""
    refusals: list[Fault] = field(default_factory=list)


def verify(config: VerifyConfig, world: World, key: str | None = None) -> Verdict:
    """Every rank calls it and gets the verdict. Only the first talks to the server."""
    model = ChatModel(config.model)
    evidence = on_rank_zero(world, partial(_ask, config, model, key))
    if not evidence.chats:
        return Verdict(faults=evidence.refusals)
    prompt_faults, comparisons = _compare(config, model, world, evidence)
    error, margin = log_prob_error(comparisons), _TIE * config.tolerance
    weight_faults = _weight_faults(config, model, world, comparisons)
    # Other weights give other replies, which then say nothing of how the server samples or stops.
    judged = [] if weight_faults else comparisons
    reply_faults = [fault for each in judged for fault in diagnosis.reply_faults(model, each, margin)]
    checks = {
        "prompts": _prompt_summary(evidence, len(prompt_faults)),
        "log-probabilities": "not checked: none to compare" if error is None else _error_summary(error, config),
        "greedy replies": _reply_summary(comparisons, margin),
        "stopping": _stop_summary(judged, reply_faults),
    }
    return Verdict(checks, [*evidence.refusals, *prompt_faults, *weight_faults, *reply_faults], error)


def _ask(config: VerifyConfig, model: ChatModel, key: str | None) -> _Evidence:
    client, evidence = Client(config.url, config.name, key), _Evidence()
    for probe in choose_probes(model, config.data, config.columns, config.prompts, config.max_new_tokens):
        try:
            evidence.chats.append((probe, client.chat(probe.request, config.max_new_tokens)))
        except RefusalError as refusal:
            if probe.has_made_up_tool:
                notice(f"The server takes no tools, and the prompts have none, so tools were not checked: {refusal}")
            else:
                evidence.refusals.append(Fault(diagnosis.REFUSAL, f"the server gave {refusal}", probe.origin))
    if not all(answer.prompt_ids for _, answer in evidence.chats):
        with suppress(RefusalError):
            answers = [(probe, client.complete(probe.ids, config.max_new_tokens)) for probe, _ in evidence.chats]
            evidence.completions = [(probe, answer) for probe, answer in answers if answer.log_probs]
    return evidence


def _compare(
    config: VerifyConfig, model: ChatModel, world: World, evidence: _Evidence
) -> tuple[list[Fault], list[Comparison]]:
    """The faults in the server's prompts, and those of its replies whose prompts are known."""
    tokenizer = model.tokenizer
    reference = Reference(model, model.load(world, config.precision), config.max_new_tokens)
    faults, chats = [], []
    for probe, answer in evidence.chats:
        fault = diagnosis.prompt_fault(tokenizer, probe, answer)
        if context := diagnosis.server_prompt(tokenizer, probe, answer):
            if comparison := reference.compare(probe, answer, context):
                chats.append(comparison)
            elif not fault:
                fault = Fault(diagnosis.WRONG_TOKENIZER, "its reply has tokens that the model lacks", probe.origin)
        faults += [fault] if fault else []
    completions = list(filter(None, (reference.compare(*asked, asked[0].ids) for asked in evidence.completions)))

    # Where the server only counts a prompt's tokens, they were guessed. The replies to known tokens test the guess.
    guessed, known = log_prob_error(chats), log_prob_error(completions)
    is_refuted = guessed is not None and known is not None and guessed > 2 * known + 10 * _EXACT
    if is_refuted or any(fault.name == diagnosis.WRONG_TEMPLATE for fault in faults):
        guesses = {probe.origin for probe, answer in evidence.chats if not answer.prompt_ids}
        faults = [replace(each, name=diagnosis.WRONG_TEMPLATE) if each.origin in guesses else each for each in faults]
        if not faults:
            errors = f"log-probabilities are off by {guessed:.2g} in chats, and by {known:.2g} after training's tokens"
            faults = [Fault(diagnosis.WRONG_TEMPLATE, f"the prompts are as long as training's, but {errors}")]
        return faults, completions or [each for each in chats if each.answer.prompt_ids]
    return faults, chats


def _weight_faults(
    config: VerifyConfig, model: ChatModel, world: World, comparisons: Sequence[Comparison]
) -> list[Fault]:
    """A short run may move a model less than rounding does. So the model that it began with is a suspect too."""
    if (error := log_prob_error(comparisons)) is None or error <= min(_EXACT, config.tolerance):
        return []
    evidence = f"log-probabilities are off by {error:.2g} on average"
    untrained = _error_before_training(config, model, world, comparisons)
    if untrained is not None and untrained < _CLEARLY_CLOSER * error:
        closer = f"and by only {untrained:.2g} from those of the model that the run began with"
        return [Fault(diagnosis.STALE_WEIGHTS, f"{evidence}, {closer}")]
    if not error <= config.tolerance:  # or is NaN
        return [Fault(diagnosis.STALE_WEIGHTS, f"{evidence}, where rounding explains {config.tolerance:g}")]
    return []


def _error_before_training(
    config: VerifyConfig, model: ChatModel, world: World, comparisons: Sequence[Comparison]
) -> float | None:
    if (record := record_behind(model.spec.source)) is None:
        return None
    try:
        source = on_rank_zero(world, partial(unchanged_source, record, flag="its old name"))
    except InputError:
        notice("The model that the run began with is gone or changed, so the server was not held against it.")
        return None
    gc.collect()  # of the trained model
    untrained = copy(model)
    untrained.spec = replace(ModelSpec.of_saved(source), vocabulary=len(model.tokenizer.tokenizer))
    reference = Reference(model, untrained.load(world, config.precision), config.max_new_tokens)
    return log_prob_error(list(map(reference.scored, comparisons)))


def _prompt_summary(evidence: _Evidence, faults: int) -> str:
    answers = [answer for _, answer in evidence.chats]
    with_tools = sum(bool(probe.conversation.tools) for probe, _ in evidence.chats)
    asked = f"{len(answers)} ({with_tools} with tools)"
    if all(answer.prompt_ids for answer in answers):
        return f"{len(answers) - faults} of {asked} have training's tokens"
    if not all(answer.prompt_length for answer in answers):
        return f"not checked: the server neither shows nor counts the tokens of these {asked}"
    equal = sum(answer.prompt_length == len(probe.ids) for probe, answer in evidence.chats)
    return f"{equal} of {asked} have training's length; the server does not show their tokens"


def _error_summary(error: float, config: VerifyConfig) -> str:
    return f"off by {error:.2g} on average; rounding may explain {config.tolerance:g}"


def _reply_summary(comparisons: Sequence[Comparison], margin: float) -> str:
    if not comparisons:
        return "not checked: the server's prompts are unknown"
    same, near = (sum(each.first_departure(gap) is None for each in comparisons) for gap in (0, margin))
    ties = f", and {near - same} more but for a near tie" if near > same else ""
    return f"{same} of {len(comparisons)} have the model's own tokens{ties}"


def _stop_summary(judged: Sequence[Comparison], faults: Sequence[Fault]) -> str:
    if wrong := sum(fault.name == diagnosis.WRONG_STOP for fault in faults):
        return f"wrong in {wrong} of {counted(len(judged), 'reply', 'replies')}"
    if ended := sum(each.answer.ended and each.is_whole for each in judged):
        return f"{ended} of {len(judged)} ended, each where the model does"
    return "not checked: no reply ended, so raise --max-new-tokens" if judged else "not checked"
