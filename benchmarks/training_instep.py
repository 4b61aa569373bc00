"""instep's side of the training benchmark: the command on its defaults, from the loaded model to the last step."""

import json
import sys
import time
from typing import Any

from instep.cli.main import run
from instep.recipes import running
from instep.training import metrics


def main() -> None:
    times: list[float] = []
    lines: list[dict[str, Any]] = []
    load_model, append = running.load_model, metrics.append

    def load_and_start_the_clock(*args: Any) -> Any:
        model = load_model(*args)
        times.append(time.perf_counter())
        return model

    def append_and_read_the_clock(path: Any, line: Any) -> None:
        append(path, line)
        lines.append(line)
        times.append(time.perf_counter())

    running.load_model, metrics.append = load_and_start_the_clock, append_and_read_the_clock
    run(["sft", *sys.argv[1:], "--device", "cpu", "--lr", "1e-5", "--eval-share", "0", "--train-on", "last"])
    tokens, losses = sum(line["tokens"] for line in lines), [line["loss"] for line in lines]
    print(json.dumps({"seconds": times[-1] - times[0], "tokens": tokens, "losses": losses}))


if __name__ == "__main__":
    main()
