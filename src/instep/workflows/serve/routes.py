"""What differs between the chat and completions routes: how a request becomes prompts, and pieces become choices."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, ClassVar, Protocol

from instep.data.config import check_template_args
from instep.data.schema.messages import Message
from instep.data.schema.records import quoted
from instep.lm.sampling.scores import ScoredToken
from instep.workflows.serve.errors import ApiError
from instep.workflows.serve.messages import api_message, read_conversation
from instep.workflows.serve.parameters import ChatParameters, CompletionParameters, Parameters
from instep.workflows.serve.served_model import ServedModel
from instep.workflows.serve.worker import Piece

Json = dict[str, Any]


class Exchange(Protocol):
    """One request on one route, with its prompts as tokens."""

    reads: ClassVar[type[Parameters]]
    id_prefix: ClassVar[str]
    kind: str
    """The `object` of the response, or of each chunk."""
    prompts: list[list[int]]
    max_tokens: int | None
    top: int | None
    """The alternatives to give for each token. With None, no log-probabilities are wanted."""
    echo: bool
    decode: Callable[[Sequence[int]], str]

    def __init__(self, parameters: Any, model: ServedModel) -> None: ...

    def choice(self, piece: Piece, prompt_scores: Sequence[list[ScoredToken]]) -> Json:
        """An entry of `choices`, for a whole reply or for the next piece of a streamed one."""

    def extras(self) -> Json:
        """Further fields of the response, or of its first chunk."""


class ChatExchange:
    reads: ClassVar[type[Parameters]] = ChatParameters
    id_prefix: ClassVar[str] = "chatcmpl"

    def __init__(self, parameters: ChatParameters, model: ServedModel) -> None:
        self._parameters, self._model = parameters, model
        if parameters.top_logprobs and not parameters.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._conversation = read_conversation(
            parameters.messages, parameters.tools, self._template_args(), model.tokenizer.images
        )
        self.kind = "chat.completion.chunk" if parameters.stream else "chat.completion"
        self.prompts = [model.chat.encode(self._conversation, set())]
        self.max_tokens = parameters.max_completion_tokens or parameters.max_tokens
        self.top = parameters.top_logprobs if parameters.logprobs else None
        self.echo = False
        self.decode: Callable[[Sequence[int]], str] = model.chat.text
        self._texts: defaultdict[int, str] = defaultdict(str)
        self._sent: defaultdict[int, dict[str, str]] = defaultdict(dict)

    def _template_args(self) -> Json:
        arguments = dict(self._parameters.chat_template_kwargs)
        if self._parameters.reasoning_effort:
            arguments["reasoning_effort"] = self._parameters.reasoning_effort
        check_template_args(arguments)
        for name in arguments:
            if not any(name in source for source in self._model.tokenizer.template.sources.values()):
                raise ApiError(f"The model's chat template never reads {quoted(name)}. Leave it out.")
        return arguments

    def extras(self) -> Json:
        wanted = self._parameters.return_token_ids
        return {"prompt_token_ids": self._model.tokenizer.plain_ids(self.prompts[0])} if wanted else {}

    def choice(self, piece: Piece, prompt_scores: Sequence[list[ScoredToken]]) -> Json:
        self._texts[piece.index] += piece.text
        turn = self._turn(self._texts[piece.index], finished=bool(piece.finish_reason))
        message = api_message(turn, _call_id)
        has_called = "tool_calls" in turn and piece.finish_reason == "stop"
        choice: Json = {"index": piece.index, "finish_reason": "tool_calls" if has_called else piece.finish_reason}
        if self._parameters.stream:
            choice["delta"] = self._delta(message, self._sent[piece.index])
        else:
            choice["message"] = message | ({"content": message["content"] or None} if "tool_calls" in turn else {})
        choice["logprobs"] = None if self.top is None else {"content": list(map(self._scores, piece.scored))}
        return choice | ({"token_ids": piece.ids} if self._parameters.return_token_ids else {})

    def _turn(self, text: str, *, finished: bool) -> Message:
        parser = self._model.chat.parser
        turn = (parser.parse if finished else parser.parse_unfinished)(text, self._conversation)
        if "tool_calls" in turn and (not self._conversation.tools or self._parameters.tool_choice == "none"):
            return {"role": "assistant", "content": text}  # the client expects no call
        return turn

    @staticmethod
    def _delta(message: Json, sent: dict[str, str]) -> Json:
        """What the message has beyond `sent`, which is brought up to date. Calls come whole, in the last chunk."""
        delta: Json = {}
        for key in ("role", "reasoning_content", "content"):
            text, before = message.get(key, ""), sent.get(key, "")
            if len(text) > len(before) and text.startswith(before):
                delta[key], sent[key] = text[len(before) :], text
        if calls := message.get("tool_calls"):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        return delta

    def _scores(self, token: ScoredToken) -> Json:
        def entry(one: int, log_prob: float) -> Json:
            model = self._model
            return {"token": model.token_text(one), "logprob": _finite(log_prob), "bytes": list(model.token_bytes(one))}

        return entry(token.id, token.log_prob) | {"top_logprobs": [entry(*each) for each in token.likeliest.items()]}


class CompletionExchange:
    reads: ClassVar[type[Parameters]] = CompletionParameters
    id_prefix: ClassVar[str] = "cmpl"

    def __init__(self, parameters: CompletionParameters, model: ServedModel) -> None:
        self._parameters, self._model = parameters, model
        self.kind = "text_completion"
        self.prompts = [model.encode(each, with_start=parameters.add_special_tokens) for each in parameters.prompts]
        self.max_tokens: int | None = parameters.max_tokens
        self.top, self.echo = parameters.logprobs, parameters.echo
        self.decode: Callable[[Sequence[int]], str] = model.continuation
        self._offsets: dict[int, int] = {}
        """For each reply that has begun, the characters in its tokens so far."""

    def extras(self) -> Json:
        return {}

    def choice(self, piece: Piece, prompt_scores: Sequence[list[ScoredToken]]) -> Json:
        number = piece.index // self._parameters.n
        given, prompt = self._parameters.prompts[number], self.prompts[number]
        is_first = piece.index not in self._offsets
        self._offsets.setdefault(piece.index, 0)
        text, ids = piece.text, piece.ids
        scored: Sequence[ScoredToken | None] = piece.scored
        if is_first and self.echo:
            text = (given if isinstance(given, str) else self._model.tokenizer.decode(prompt)) + text
            if self.top is not None:
                ids, scored = prompt + ids, [None, *prompt_scores[number], *scored]  # nothing predicts the first token
        log_probs = None if self.top is None else self._scores(piece.index, ids, scored)
        choice = {"index": piece.index, "text": text, "logprobs": log_probs, "finish_reason": piece.finish_reason}
        if self._parameters.return_token_ids:
            choice |= {"token_ids": piece.ids} | ({"prompt_token_ids": prompt} if is_first else {})
        if self._parameters.return_weight_versions and piece.finish_reason:
            choice["weight_versions"] = _spans(piece.versions)
        return choice

    def _scores(self, index: int, ids: list[int], scored: Sequence[ScoredToken | None]) -> Json:
        def likeliest(token: ScoredToken) -> dict[str, float]:
            # Where two tokens spell the same, the likelier is written last, and stays.
            rising = sorted((token.likeliest | {token.id: token.log_prob}).items(), key=lambda item: item[1])
            return {self._model.token_text(one): _finite(log_prob) for one, log_prob in rising}

        lengths = (len(self._model.token_bytes(token).decode(errors="ignore")) for token in ids)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": list(map(self._model.token_text, ids)),
            "token_logprobs": [token and _finite(token.log_prob) for token in scored],
            "top_logprobs": [token and likeliest(token) for token in scored],
            "text_offset": offsets,
        }


def _spans(versions: Sequence[str]) -> list[Json]:
    """Each stretch of tokens that one version of the weights sampled."""
    stretches = [(version, len(list(tokens))) for version, tokens in groupby(versions)]
    bounds = pairwise(accumulate((length for _, length in stretches), initial=0))
    return [{"version": each, "start": a, "end": b} for (each, _), (a, b) in zip(stretches, bounds, strict=True)]


def _call_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other id when the client sends it back."""
    return secrets.token_hex(5)[:9]


def _finite(log_prob: float) -> float:
    """JSON has no infinity. This is OpenAI's stand-in."""
    return max(-9999.0, log_prob)
