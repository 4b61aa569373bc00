"""How models set their reasoning off from their answer, for templates that leave it to the model to write."""

import re
from dataclasses import dataclass
from functools import cached_property

_LONGEST_PREFILL = 80


@dataclass(frozen=True)
class ReasoningMarks:
    """What a family of models writes before and after its reasoning."""

    opening: str
    closing: str
    layout: str
    """A whole block, with the white space that the models put around the marks."""

    def split(self, content: str) -> tuple[str, str]:
        """The block of reasoning that a reply starts with, if any, and the answer. The opening mark may be missing."""
        before, closing, after = content.strip().rpartition(self.closing)
        if closing:
            answer = after.lstrip()
            return before + closing + after.removesuffix(answer), answer
        return (after, "") if after.startswith(self.opening) else ("", content)

    def inside(self, block: str) -> str:
        return block.strip().removeprefix(self.opening).removesuffix(self.closing).strip()

    def prefill(self, prompt: str) -> str:
        """The marks with which a prompt ends: they open the reasoning, or close it before the model can begin."""
        found = self._prefill.search(prompt[-_LONGEST_PREFILL:])
        return found[0] if found else ""

    def without_empty_block(self, reply: str) -> str:
        before, closing, after = reply.partition(self.closing)
        return after if closing and not self.inside(before) else reply

    @cached_property
    def _prefill(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{re.escape(self.opening)}\s*)?(?:{re.escape(self.closing)}\s*)?\Z")


THINK = ReasoningMarks("<think>", "</think>", "<think>\n{}\n</think>\n\n")
_KNOWN = (
    THINK,
    ReasoningMarks("<|channel>thought", "<channel|>", "<|channel>thought\n{}\n<channel|>"),  # Gemma 4
    ReasoningMarks("[THINK]", "[/THINK]", "[THINK]{}[/THINK]"),  # Mistral
)


def marks_in(template: str) -> ReasoningMarks | None:
    """The marks that a template's source spells, if only to strip them from earlier turns."""
    return next((marks for marks in _KNOWN if marks.opening in template or marks.closing in template), None)
