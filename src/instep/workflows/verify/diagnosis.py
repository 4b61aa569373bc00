"""From a server's replies, and the trained model's view of them, to what is wrong with the server.

The model scores the server's own tokens, after the prompt that the server used. So a reply that rounding sent another
way is still compared token by token, and a fault in the prompt does not look like one in the weights.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from instep.data.chat.matching import shared_length
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.records import quoted
from instep.lm.sampling.scores import ScoredToken
from instep.workflows.chat_model import ChatModel
from instep.workflows.verify.client import Answer
from instep.workflows.verify.probes import Probe

WRONG_TEMPLATE = "wrong template"
DOUBLED_START = "doubled start token"
WRONG_TOKENIZER = "wrong tokenizer"
STALE_WEIGHTS = "stale weights"
WRONG_STOP = "wrong stop token"
NOT_GREEDY = "wrong sampling"
WRONG_PARSING = "wrong parsing"
REFUSAL = "refused request"

ADVICE = {
    WRONG_TEMPLATE: "Give the server the chat template in the run's model folder.",
    DOUBLED_START: "Either the template or the server's tokenizer must write the start token, as training had it.",
    WRONG_TOKENIZER: "Export the model again, with the run's own tokenizer.",
    STALE_WEIGHTS: "Export the run again and restart the server. For a model in fewer than 8 bits, raise --tolerance.",
    WRONG_STOP: "The server must stop at the tokens in eos_token_id of generation_config.json, and at no others.",
    NOT_GREEDY: "Turn the server's default penalties and biases off.",
    WRONG_PARSING: "Turn on the server's parsers for this model's tool calls and reasoning.",
    REFUSAL: "Check the server's log, its context length and its flags for tool calls.",
}
_SHOWN_TOKENS = 8
_NEGLIGIBLE = -20.0
"""Lower log-probabilities count as this. Some servers cut them off, and none is ever sampled."""


@dataclass(frozen=True)
class Fault:
    name: str
    """One of the keys of `ADVICE`."""
    evidence: str
    origin: str = ""
    """The prompt that showed it."""


@dataclass(frozen=True)
class Comparison:
    """A server's reply as tokens, and the trained model's scores for them."""

    probe: Probe
    answer: Answer
    context: list[int]
    """The prompt that the server used."""
    ids: list[int]
    is_whole: bool
    """False if only the reply's first tokens could be told."""
    scored: list[ScoredToken]
    """One for each id, and a last one for what would follow."""

    def first_departure(self, margin: float) -> int | None:
        """Where the server first took a token that the model finds less likely than its own, by more than `margin`."""
        return next((at for at, token in enumerate(self.scored[:-1]) if _gap(token, token.log_prob) > margin), None)


def log_prob_error(comparisons: Sequence[Comparison]) -> float | None:
    """The mean difference, over each sampled token and the likeliest in its place. None if the server gives none.

    A tuned model is sure of most tokens, and so is a stale one. It is the alternatives that tell them apart.
    """
    differences = [
        abs(max(theirs, _NEGLIGIBLE) - max(ours, _NEGLIGIBLE))
        for each in comparisons
        for given, token in zip(each.answer.log_probs, each.scored[:-1], strict=False)
        for theirs, ours in zip(given, [token.log_prob, *token.likeliest.values()], strict=False)
    ]
    return fmean(differences) if differences else None


def server_prompt(tokenizer: ChatTokenizer, probe: Probe, answer: Answer) -> list[int] | None:
    """The prompt's tokens on the server. Where it only counts them, the likeliest guess, if there is one."""
    if answer.prompt_ids:
        return answer.prompt_ids
    if answer.prompt_length in (None, len(probe.ids)):
        return probe.ids
    return [_start_ids(tokenizer, probe)[0], *probe.ids] if answer.prompt_length == len(probe.ids) + 1 else None


def prompt_fault(tokenizer: ChatTokenizer, probe: Probe, answer: Answer) -> Fault | None:
    ours, theirs = probe.ids, server_prompt(tokenizer, probe, answer)
    if theirs == ours:
        return None
    counts = f"the server's prompt has {answer.prompt_length} tokens, and training's has {len(ours)}"
    if theirs is None:
        return Fault(WRONG_TEMPLATE, counts, probe.origin)
    if not answer.prompt_ids:
        return Fault(DOUBLED_START, counts, probe.origin)
    if not in_vocabulary(tokenizer, theirs):
        return Fault(WRONG_TOKENIZER, "the server's prompt has tokens that the model lacks", probe.origin)
    at = shared_length(ours, theirs)

    def around(ids: list[int], show: Any) -> str:
        return quoted(show(ids[max(0, at - _SHOWN_TOKENS // 2) : at + _SHOWN_TOKENS]), 200)

    def divided(ids: list[int]) -> str:
        return "|".join(tokenizer.decode([token]) for token in ids)

    if theirs[1:] == ours and theirs[0] in _start_ids(tokenizer, probe):
        extra = quoted(tokenizer.decode(theirs[:1]))
        return Fault(DOUBLED_START, f"the server puts a further {extra} before training's prompt", probe.origin)
    is_same_text = tokenizer.decode(ours) == tokenizer.decode(theirs)
    name, show = (WRONG_TOKENIZER, divided) if is_same_text else (WRONG_TEMPLATE, tokenizer.decode)
    evidence = f"at token {at} the server has {around(theirs, show)} where training has {around(ours, show)}"
    return Fault(name, evidence, probe.origin)


def in_vocabulary(tokenizer: ChatTokenizer, ids: Sequence[int]) -> bool:
    return not ids or (min(ids) >= 0 and max(ids) < len(tokenizer.tokenizer))


def _start_ids(tokenizer: ChatTokenizer, probe: Probe) -> list[int]:
    return [token for token in (tokenizer.tokenizer.bos_token_id, probe.ids[0]) if token is not None]


def reply_faults(model: ChatModel, comparison: Comparison, margin: float) -> Iterator[Fault]:
    """What is wrong with one reply, if the weights are right. Tokens within `margin` of the likeliest are a tie."""
    tokenizer, ids, answer, origin = model.tokenizer, comparison.ids, comparison.answer, comparison.probe.origin

    def spelled(token: int) -> str:
        return quoted(tokenizer.decode([token]))

    def place(at: int) -> str:
        return f"after {quoted(tokenizer.decode(ids[max(0, at - _SHOWN_TOKENS) : at]), 200)}" if at else "at the start"

    if (at := next((at for at, token in enumerate(ids[:-1]) if token in tokenizer.stop_ids), None)) is not None:
        yield Fault(WRONG_STOP, f"the server goes on past {spelled(ids[at])}, {place(at)}", origin)
    elif (at := comparison.first_departure(margin)) is not None:
        best = next(iter(comparison.scored[at].likeliest))
        if best in tokenizer.stop_ids:
            yield Fault(WRONG_STOP, f"the model ends with {spelled(best)} {place(at)}, but the server goes on", origin)
        else:
            evidence = f"{place(at)} the server takes {spelled(ids[at])}, and the model clearly prefers {spelled(best)}"
            yield Fault(NOT_GREEDY if answer.log_probs else STALE_WEIGHTS, evidence, origin)
    elif answer.ended and comparison.is_whole and not _ends_here(tokenizer, comparison, margin):
        following = spelled(next(iter(comparison.scored[-1].likeliest)))
        yield Fault(WRONG_STOP, f"the server stops {place(len(ids))}, where the model goes on with {following}", origin)
    elif answer.ended and comparison.is_whole and answer.message is not None:
        conversation, given = comparison.probe.conversation, essence(answer.message)
        expected, shorter = (essence(model.parser.parse(model.text(each), conversation)) for each in (ids, ids[:-1]))
        if given == shorter != expected:
            yield Fault(WRONG_STOP, f"the server stops at {spelled(ids[-1])}, and leaves it out of the reply", origin)
        elif conversation.tools and expected["calls"] != given["calls"]:
            evidence = f"the reply calls {json.dumps(expected['calls'])}, and the server gives {json.dumps(given)}"
            yield Fault(WRONG_PARSING, evidence, origin)


def _ends_here(tokenizer: ChatTokenizer, comparison: Comparison, margin: float) -> bool:
    """Some servers list the token that ended a reply, and some leave it out."""
    following = comparison.scored[-1]
    stops = [log_prob for token, log_prob in following.likeliest.items() if token in tokenizer.stop_ids]
    is_listed = bool(comparison.ids) and comparison.ids[-1] in tokenizer.stop_ids
    return is_listed or any(_gap(following, log_prob) <= margin for log_prob in stops)


def _gap(token: ScoredToken, log_prob: float) -> float:
    return max(token.likeliest.values()) - log_prob


def essence(message: Mapping[str, Any]) -> dict[str, Any]:
    """A turn, ours or a server's, without its calls' ids and the white space around its texts."""
    calls = []
    for call in message.get("tool_calls") or ():
        try:
            arguments = call["function"]["arguments"]
            calls.append([call["function"]["name"], json.loads(arguments) if isinstance(arguments, str) else arguments])
        except (LookupError, TypeError, ValueError):
            calls.append([None, call])
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return {"content": str(message.get("content") or "").strip(), "reasoning": str(reasoning).strip(), "calls": calls}
