"""Runs each measurement in a process of its own, under a time limit, and writes its results down as they come."""

import json
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Measurement = Callable[..., Iterator[Result]]


@dataclass(frozen=True)
class Row:
    """A line of the closing table."""

    what: str
    measured: str
    target: str = ""
    is_met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "met", False: "missed", None: ""}[self.is_met]
        return f"| {self.what} | {self.measured} | {self.target} | {verdict} |"


def figure(what: str, value: float | None, form: str, *, least: float | None = None, most: float | None = None) -> Row:
    """A row for a number, in the format `form`, with a target that it should reach or stay within."""
    target = least if most is None else most
    is_met = None if value is None or target is None else value >= target if most is None else value <= target
    shown = "not measured" if value is None else form.format(value)
    return Row(what, shown, "" if target is None else form.format(target), is_met)


class Bench:
    """One call of the benchmark: its folders, its clock and what has gone wrong so far."""

    def __init__(self, out: Path, scratch: Path, data: Path | None, *, is_toy: bool) -> None:
        self.out, self.scratch, self.data, self.is_toy = out, scratch, data, is_toy
        self.device = "cpu" if is_toy else "cuda"
        self.has_failed = False
        self.remarks: list[str] = []
        """Failures, and instep's notices: a kernel that was dropped explains a slow result."""
        self._part, self._end = "", float("inf")
        for folder in (out, scratch):
            folder.mkdir(parents=True, exist_ok=True)

    def begin(self, part: str, seconds: float) -> None:
        self._part, self._end = part, time.monotonic() + seconds

    def measure(self, name: str, measurement: Measurement, *arguments: Any, limit: float) -> list[Result]:
        """What the measurement yields before it ends, fails, or has run for `limit` seconds or past its part's end."""
        began, results = time.monotonic(), []
        for message in self._messages(name, measurement, arguments, min(began + limit, self._end)):
            self._write({"name": name, "after_seconds": round(time.monotonic() - began, 1), **message})
            if "failure" in message:
                self.has_failed = True
                self.remarks.append(f"FAILED: {name}: {message['failure']}")
            elif "notice" not in message:
                results.append(message)
            elif not any(remark.endswith(message["notice"]) for remark in self.remarks):
                self.remarks.append(f"{name}: {message['notice']}")
        return results

    def note(self, row: Row) -> Row:
        """Write a row down at once, since the call may be cut off before its table. A toy meets no target."""
        if self.is_toy:
            row = Row(row.what, row.measured)
        self._write(asdict(row))
        print(row, file=sys.stderr, flush=True)
        return row

    def _write(self, record: Result) -> None:
        with (self.out / "gpu.jsonl").open("a") as file:
            print(json.dumps({"part": self._part, **record}), file=file)

    def _messages(self, name: str, measurement: Measurement, arguments: tuple, end: float) -> Iterator[Result]:
        if end <= time.monotonic():
            yield {"failure": "its part had no time left"}
            return
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(name, measurement, arguments, theirs, self.out / "gpu.log"))
        process.start()
        theirs.close()
        try:
            while ours.poll(max(0.0, end - time.monotonic())):
                if (message := ours.recv()) is None:
                    return
                yield message
            yield {"failure": "it ran out of time"}
        except EOFError:
            process.join(5)
            yield {"failure": f"its process ended with status {process.exitcode}"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _serve(name: str, measurement: Measurement, arguments: tuple, pipe: Connection, log: Path) -> None:
    os.setpgid(0, 0)  # so that whatever it starts ends with it
    with log.open("a") as file:
        print(f"--- {name}", file=file, flush=True)
        for stream in (sys.__stdout__, sys.__stderr__):
            os.dup2(file.fileno(), stream.fileno())
    logging.getLogger("instep").addHandler(_Forwarder(pipe))
    try:
        for result in measurement(*arguments):
            pipe.send(result)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failure": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"})
    sys.stdout.flush()
    pipe.send(None)


class _Forwarder(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send({"notice": record.getMessage()})
