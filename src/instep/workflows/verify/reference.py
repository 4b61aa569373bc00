"""The model that a server is held against. It turns the server's replies into tokens, and scores them."""

from dataclasses import replace
from functools import cached_property

from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.matching import shared_length
from instep.data.schema.records import BadRowError, UnusableRowError
from instep.lm.model import LanguageModel
from instep.lm.sampling import Request, Sampler, Sampling, make_sampler
from instep.lm.sampling.scores import score_sequence
from instep.workflows.chat_model import ChatModel
from instep.workflows.verify.client import ALTERNATIVES, Answer
from instep.workflows.verify.diagnosis import Comparison, essence, in_vocabulary
from instep.workflows.verify.probes import Probe


class Reference:
    """Every rank makes the same calls."""

    def __init__(self, model: ChatModel, policy: LanguageModel, max_new_tokens: int) -> None:
        self._model, self._tokenizer, self._policy = model, model.tokenizer, policy
        self._greedy = Sampling(temperature=0, max_new_tokens=max_new_tokens, stop_ids=model.tokenizer.stop_ids)

    def compare(self, probe: Probe, answer: Answer, context: list[int]) -> Comparison | None:
        """None if the server's tokens are not the model's."""
        if not in_vocabulary(self._tokenizer, context + (answer.ids or [])):
            return None
        if answer.ids or answer.texts:
            ids = self._listed_ids(answer)
            is_whole = len(ids) == len(answer.ids or answer.texts)
        else:
            ids, is_whole = self._ids_of_message(probe, answer, context)
        return self.scored(Comparison(probe, answer, context, ids, is_whole, []))

    def scored(self, comparison: Comparison) -> Comparison:
        sequence = [*comparison.context, *comparison.ids, 0]  # any token, for the likeliest ones in its place
        scored = score_sequence(self._policy, sequence, len(comparison.context), ALTERNATIVES)
        return replace(comparison, scored=scored)

    def _listed_ids(self, answer: Answer) -> list[int]:
        """The tokens that the server lists, as far as they can be trusted to be all of them."""
        if answer.ids and len(answer.ids) == answer.length:
            return answer.ids
        ids = []
        for token in answer.ids or map(self._token_spelling, answer.texts):
            # llama.cpp lists only the last of the tokens that make up one character.
            if token is None or "\ufffd" in self._tokenizer.decode([token]):
                break
            ids.append(token)
        return ids

    def _token_spelling(self, text: str) -> int | None:
        return self._by_spelling.get(text)

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        """Each token is decoded twice over, since SentencePiece drops a space at the start of a text."""
        backend, tokens = self._tokenizer.tokenizer.backend_tokenizer, range(len(self._tokenizer.tokenizer))
        once, twice = (backend.decode_batch([[token] * times for token in tokens], False) for times in (1, 2))
        # Of two that spell the same, the later stays: SentencePiece has its tokens for single bytes first.
        return {both[len(first) :]: token for token, first, both in zip(tokens, once, twice, strict=True)}

    def _ids_of_message(self, probe: Probe, answer: Answer, context: list[int]) -> tuple[list[int], bool]:
        """The tokens of a reply that came as text alone, up to where it leaves the model's, and whether that is all.

        Beyond that place the model can't say how the server divided the text.
        """
        [[own]] = self._sampler.sample([Request(context)], self._greedy)
        given, own_text = essence(answer.message or {}), self._model.text(own.ids)
        own_turn = essence(self._model.parser.parse(own_text, probe.conversation))
        if given == own_turn or given["content"] == own_text.strip():
            return own.ids, True
        ids = self._written(probe, given)
        shared = shared_length(own.ids, ids)
        # The limit may have cut the server's last token or call short, so that it reads as another.
        if not answer.ended and shared >= len(ids) - 1:
            return ids[:shared], False
        return ids[: shared + 1], shared == len(ids)

    def _written(self, probe: Probe, given: dict) -> list[int]:
        """The tokens that training would teach for this turn, without the one that ends it."""
        turn = {"role": "assistant", "content": given["content"]}
        calls = [{"type": "function", "function": {"name": name, "arguments": rest}} for name, rest in given["calls"]]
        turn |= {
            key: value for key, value in (("tool_calls", calls), ("reasoning_content", given["reasoning"])) if value
        }
        conversation = replace(probe.conversation, messages=[*probe.conversation.messages, turn])
        try:
            rendered = LossMasker(self._tokenizer).conversation(conversation, "last", set())[-1]
            text = rendered.text[rendered.loss_mask[0][0] :]
        except (BadRowError, UnusableRowError):
            text = given["content"]
        ids = self._tokenizer.encode([text.encode(errors="replace").decode()])[0].ids.tolist()
        return ids[: next((at for at, token in enumerate(ids) if token in self._tokenizer.stop_ids), None)]

    @cached_property
    def _sampler(self) -> Sampler:
        return make_sampler(self._policy)
