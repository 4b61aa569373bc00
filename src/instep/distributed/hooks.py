"""Hooks on a world: typed events that the layers above emit as they work, and their listeners."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar


@dataclass(frozen=True)
class Event:
    """A named point in a step. Each layer has its own subclasses, which say what a listener gets to see."""

    phase: str
    step: int
    """From 1."""


SomeEvent = TypeVar("SomeEvent", bound=Event)


class Hooks:
    """The listeners of one world and its subgroups. Stop requests and fault injection work through them."""

    def __init__(self) -> None:
        self._listeners: list[tuple[type[Event], Callable[[Any], object]]] = []

    @contextmanager
    def listening(self, kind: type[SomeEvent], listener: Callable[[SomeEvent], object]) -> Iterator[None]:
        """Inside, `listener` hears each event of that class on the thread that emits it. It may raise."""
        self._listeners.append((kind, listener))
        try:
            yield
        finally:
            self._listeners.remove((kind, listener))

    def emit(self, event: Event) -> None:
        for kind, listener in tuple(self._listeners):
            if isinstance(event, kind):
                listener(event)
