"""instep's side of the training benchmark: a command on its defaults, from the loaded models to the last step."""

import json
import sys
import time
from typing import Any

from instep.cli.main import run
from instep.lm import reward_model
from instep.recipes import algorithm
from instep.training import metrics


def main() -> None:
    loads: list[tuple[float, float]] = []
    lines: list[dict[str, Any]] = []
    build_model, append = algorithm.build_model, metrics.append

    def timed_load(*args: Any, **options: Any) -> Any:
        began, model = time.perf_counter(), build_model(*args, **options)
        loads.append((began, time.perf_counter()))
        return model

    def append_and_read_the_clock(path: Any, line: Any) -> None:
        append(path, line)
        if path.name == "metrics.jsonl":
            lines.append(line | {"clock": time.perf_counter()})

    algorithm.build_model = reward_model.build_model = timed_load
    metrics.append = append_and_read_the_clock
    run([*sys.argv[1:], "--device", "cpu", "--lr", "1e-5", "--eval-share", "0"])
    seconds = lines[-1]["clock"] - loads[0][0] - sum(end - began for began, end in loads)
    tokens = sum(line["sampled_tokens" if "reward" in line else "tokens"] for line in lines)
    print(json.dumps({"seconds": seconds, "tokens": tokens, "losses": [line["loss"] for line in lines]}))


if __name__ == "__main__":
    main()
