"""The actor between a Ray job's driver and its workers. It stands apart so that it need not import Ray Train."""

from collections import defaultdict
from dataclasses import dataclass

from instep.distributed.launch.supervisor import Cause


@dataclass(frozen=True)
class News:
    """What a worker has seen of its process since it last posted."""

    rank: int
    host: str
    stdout: bytes = b""
    stderr: bytes = b""
    cause: Cause | None = None
    has_ended: bool = False


class Mailbox:
    def __init__(self) -> None:
        self._news: list[News] = []
        self._signals: dict[int, list[int]] = defaultdict(list)

    def post(self, news: News) -> list[int]:
        """Gives the signals that the driver wants sent to this rank."""
        self._news.append(news)
        return self._signals.pop(news.rank, [])

    def collect(self) -> list[News]:
        news, self._news = self._news, []
        return news

    def order(self, rank: int, number: int) -> None:
        self._signals[rank].append(number)
