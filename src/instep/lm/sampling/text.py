"""Incremental detokenising: a reply's text as its tokens arrive, up to a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE_CHARACTER = "\ufffd"


class Detokenizer:
    """Turns one reply's tokens into text, a token at a time. The pieces that it gives add up to `text`.

    It holds back half of a character, and text that may be the start of a stop string. `decode` gives the text of any
    stretch of tokens, and leaves out those that should not show, such as the one that ends a reply.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], stop: Sequence[str] = ()) -> None:
        self._decode, self._stop = decode, [string for string in stop if string]
        self._window: list[int] = []
        """The latest tokens. They are decoded together, since a space or a character may depend on the one before."""
        self._context = 0
        """How many of them are only there for that."""
        self._read = 0
        """How many characters of their text have been read."""
        self._held = ""
        self.text = ""
        """All that has been given so far."""
        self.stopped: str | None = None
        """The stop string that was met. Neither it nor anything after it is given."""

    @classmethod
    def of(cls, ids: Sequence[int], decode: Callable[[Sequence[int]], str], stop: Sequence[str] = ()) -> "Detokenizer":
        """One that has read a whole reply."""
        detokenizer = cls(decode, stop)
        for token in ids:
            detokenizer.add(token)
        detokenizer.finish()
        return detokenizer

    def add(self, token: int) -> str:
        """Take the next token, and give the text that has become certain, which may be none."""
        if self.stopped is not None:
            return ""
        self._window.append(token)
        decoded = self._decode(self._window)
        new = decoded.rstrip(_INCOMPLETE_CHARACTER)[self._read :]
        self._read += len(new)
        if new and not decoded.endswith(_INCOMPLETE_CHARACTER):
            # A decoder may drop leading spaces, so the context must be tokens that show by themselves.
            latest = self._window[self._context :]
            if (alone := self._decode(latest)).strip():
                self._window, self._context, self._read = latest, len(latest), len(alone)
        return self._give(new, is_last=False)

    def finish(self) -> str:
        """Give what was held back, once the reply has ended."""
        rest = "" if self.stopped is not None else self._decode(self._window)[self._read :]
        self._read += len(rest)
        return self._give(rest, is_last=True)

    def _give(self, new: str, *, is_last: bool) -> str:
        text = self._held + new
        # The stop string that ends first wins, so that the result does not depend on where tokens are divided.
        if met := [(text.index(string) + len(string), -len(string), string) for string in self._stop if string in text]:
            self.stopped = min(met)[2]
            given, self._held = text[: text.index(self.stopped)], ""
        else:
            certain = len(text) if is_last else self._possible_stop(text)
            given, self._held = text[:certain], text[certain:]
        self.text += given
        return given

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of the text starts that some stop string begins with."""
        earliest = max(0, len(text) - max(map(len, self._stop), default=0))
        starts = (at for at in range(earliest, len(text)) if any(string.startswith(text[at:]) for string in self._stop))
        return next(starts, len(text))
