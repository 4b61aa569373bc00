"""Time `instep sft` beside TRL and transformers' Trainer, on the same rows and cores, and print the ratios.

    python -m benchmarks.training --data dolly.jsonl --search --steps 3
    python -m benchmarks.training --data dolly.jsonl --steps 10 --repeats 3 --trl micro=4 --trainer micro=2

instep runs on its defaults. Each peer gets the setting given, or with --search the fastest of several.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.peers import TRL, peer_python
from instep.data.columns import ColumnMap
from instep.data.readers.files import DataFile
from instep.data.shapes import ExampleReader
from instep.devices.cpu import Cpu

BATCH = 16
LONGEST_ROW = 1500
HERE = Path(__file__).resolve().parent
# Keeps freed pages in the process, which saves the peers up to a third where page faults are slow.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_TOP_PAD_": str(1 << 28)}


@dataclass(frozen=True)
class Setting:
    """One way to run a peer. Its rows are always flattened, since padding is slower at every size."""

    trainer: str
    micro: int
    processes: int = 1

    def __str__(self) -> str:
        name = "TRL" if self.trainer == "trl" else "Trainer"
        return f"{name}, {self.micro} rows a pass" + (f", {self.processes} processes" if self.processes > 1 else "")

    def changed(self, words: list[str]) -> "Setting":
        return replace(self, **{name: int(value) for name, value in (word.split("=") for word in words)})


SEARCHED = {
    "trl": [Setting("trl", 2), Setting("trl", 4), Setting("trl", 8), Setting("trl", 2, processes=2)],
    "trainer": [Setting("trainer", 2), Setting("trainer", 4)],
}


@dataclass(frozen=True)
class Result:
    seconds: float
    gigabytes: float
    tokens: int
    losses: list[float]


def workload(path: Path) -> Iterator[dict[str, object]]:
    """The file's conversations of up to 1,500 characters, each as a prompt and its last reply."""
    columns = ColumnMap.parse({})
    reader = ExampleReader(columns)
    for _, row in DataFile(path, columns).records():
        conversation = reader.read(row).main
        turns = [] if isinstance(conversation, str) else conversation.messages
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
        # The blank line that joins an instruction to its context is not the file's own text.
        if turns and turns[-1]["role"] == "assistant" and sum(len(t["content"]) for t in turns) <= LONGEST_ROW + 2:
            yield {"prompt": turns[:-1], "completion": turns[-1:]}


def run(setting: Setting | None, model: str, rows: Path, steps: int) -> Result:
    """None runs instep."""
    with tempfile.TemporaryDirectory() as out:
        common = ["--model", model, "--data", rows, "--steps", steps, "--out", out]
        if setting is None:
            measured = measure([sys.executable, "-m", "benchmarks.training_instep", *common])
        else:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            launcher = [*launcher, "--nproc-per-node", str(setting.processes)] if setting.processes > 1 else []
            options = ["--trainer", setting.trainer, "--micro", setting.micro, "--precision", Cpu().fastest_precision()]
            command = [peer_python("trl", TRL), *launcher, HERE / "training_peer.py", *common, *options]
            measured = measure(command, PEER_ALLOCATOR)
    found = json.loads(measured.stdout.splitlines()[-1])
    result = Result(found["seconds"], measured.peak_bytes / 1e9, found["tokens"], found["losses"])
    print(
        f"{setting or 'instep'!s:36} {result.seconds:6.1f} s {result.gigabytes:5.2f} GB  {result.tokens:,} tokens, "
        f"mean loss {statistics.mean(result.losses):.3f}",
        flush=True,
    )
    return result


def spread(values: list[float], digits: int) -> str:
    extremes = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.{digits}f}{extremes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples" / "questions.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--search", action="store_true", help="find each peer's fastest setting first")
    parser.add_argument("--trl", nargs="+", default=["micro=4"], metavar="NAME=N", help="micro and processes")
    parser.add_argument("--trainer", nargs="+", default=["micro=2"], metavar="NAME=N")
    arguments = parser.parse_args()

    rows = list(islice(workload(arguments.data), BATCH * arguments.steps))
    if len(rows) < BATCH * arguments.steps:
        parser.error(f"{arguments.data} has {len(rows)} fitting rows, which is fewer than {arguments.steps} steps take")
    cpu = Cpu()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"{cpu.chip()}, {cpu.fastest_precision()}; {versions}, {TRL}; {arguments.steps} steps of {BATCH} rows")

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        results: dict[Setting | None, list[Result]] = {None: []}
        for name, candidates in SEARCHED.items():
            if arguments.search:
                tried = {setting: run(setting, arguments.model, file, arguments.steps) for setting in candidates}
                fastest = min(tried, key=lambda setting: tried[setting].seconds)
                results[fastest] = [tried[fastest]]
            else:
                results[Setting(name, 1).changed(getattr(arguments, name))] = []
        for repeat in range(arguments.repeats):  # in turns, so that a slow spell of the machine hits all alike
            for setting, own in results.items():
                if len(own) == repeat:
                    own.append(run(setting, arguments.model, file, arguments.steps))

    print("\n| trainer | seconds | peak GB | instep's speed | instep's memory |\n|---|---|---|---|---|")
    for setting, own in results.items():
        pairs = list(zip(own, results[None], strict=True))
        cells = [spread([r.seconds for r in own], 1), spread([r.gigabytes for r in own], 2)]
        cells.append(spread([theirs.seconds / ours.seconds for theirs, ours in pairs], 2) if setting else "")
        cells.append(spread([ours.gigabytes / theirs.gigabytes for theirs, ours in pairs], 2) if setting else "")
        print(f"| {setting or 'instep'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
