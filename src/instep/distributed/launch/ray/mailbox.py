"""The mailbox between a Ray job's driver and its workers. It stands apart so that it need not import Ray Train."""

from collections import defaultdict
from dataclasses import dataclass

from instep.distributed.launch.supervisor import ExitCause


@dataclass(frozen=True)
class WorkerUpdate:
    """A worker's report of its rank process: the output since it last posted, and whether and why it has ended."""

    rank: int
    host: str
    stdout: bytes = b""
    stderr: bytes = b""
    cause: ExitCause | None = None
    has_ended: bool = False


class Mailbox:
    """A Ray actor that holds workers' updates for the driver, and the driver's signals for the workers."""

    def __init__(self) -> None:
        self._updates: list[WorkerUpdate] = []
        self._signals: dict[int, list[int]] = defaultdict(list)
        self._cards: dict[str, list[dict[str, str]]] = defaultdict(list)

    def add_cards(self, node: str, variables: dict[str, str]) -> None:
        self._cards[node].append(variables)

    def cards_on(self, node: str) -> list[dict[str, str]]:
        """For each worker on the node, the variables that name its card."""
        return self._cards[node]

    def post(self, update: WorkerUpdate) -> list[int]:
        """Take an update, and give the signals that the driver wants sent to that rank."""
        self._updates.append(update)
        return self._signals.pop(update.rank, [])

    def collect(self) -> list[WorkerUpdate]:
        updates, self._updates = self._updates, []
        return updates

    def request_signal(self, rank: int, number: int) -> None:
        self._signals[rank].append(number)
