"""Time a recipe beside TRL, on the same rows and cores, and print the ratios. `sft` also meets transformers' Trainer.

    python -m benchmarks.training sft --data dolly.jsonl --search --steps 3
    python -m benchmarks.training dpo --data pairs.jsonl --steps 10 --repeats 3 --trl micro=1

instep runs on its defaults. Each peer gets the setting given, or with --search the fastest of several.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path

from benchmarks import workloads
from benchmarks.arithmetic import matmul_rate
from benchmarks.measure import measure, spread
from benchmarks.peers import TRL, TRL_WITH_PPO, peer_python
from instep.devices.cpu.accelerator import Cpu

BATCH = 16
HERE = Path(__file__).resolve().parent
# Keeps freed pages in the process, which saves the peers up to a third where page faults are slow.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_TOP_PAD_": str(1 << 28)}


@dataclass(frozen=True)
class Workload:
    """One recipe's benchmark: its rows, and how both sides are set up for it."""

    rows: Callable[..., Iterator[dict]]
    micro: int
    """TRL's fastest micro-batch size in rows, as far as it has been searched."""
    flags: tuple[str, ...] = ()
    """What makes instep's command do the same work as the peer."""
    rows_per_step: int = BATCH
    allocator: int = 1


SAMPLING = ("--max-new-tokens", "64", "--temperature", "1")
WORKLOADS = {
    "sft": Workload(workloads.conversations, 4, ("--train-on", "last")),
    "reward": Workload(workloads.pairs, 1),
    "dpo": Workload(workloads.pairs, 1),
    "kto": Workload(workloads.feedback, 2),
    "distill": Workload(workloads.conversations, 1, ("--train-on", "last")),
    "on_policy": Workload(workloads.prompts, 4, ("--replies", "student", "--reverse-kl", "1", *SAMPLING[:2])),
    "grpo": Workload(workloads.prompts, 4, (*SAMPLING, "--group-size", "8", "--reward", f"{HERE}/digits.py:share"), 2),
    "ppo": Workload(workloads.prompts, 4, (*SAMPLING, "--ppo-epochs", "1"), allocator=0),
}


@dataclass(frozen=True)
class Setting:
    """One way to run a peer. In `sft` its rows are always flattened, since padding is slower at every size."""

    trainer: str
    micro: int
    processes: int = 1
    allocator: int = 1
    """Whether it gets PEER_ALLOCATOR."""
    fp32: int = 0
    """Whether it stays in fp32 on a chip with bf16, where each new shape costs torch a compilation."""

    def __str__(self) -> str:
        name = "Trainer" if self.trainer == "trainer" else "TRL"
        extras = {f"{self.processes} processes": self.processes > 1, "pages kept": self.allocator, "fp32": self.fp32}
        return ", ".join([name, f"micro-batch {self.micro}", *(text for text, holds in extras.items() if holds)])

    def changed(self, words: list[str]) -> "Setting":
        return replace(self, **{name: int(value) for name, value in (word.split("=") for word in words)})

    def neighbours(self) -> list["Setting"]:
        fewest = 2 if self.trainer == "kto" else 1  # its baseline exchanges replies within a micro-batch
        sizes = sorted({max(fewest, self.micro // 2), self.micro, min(BATCH, self.micro * 2)})
        others = [replace(self, allocator=1 - self.allocator), replace(self, micro=sizes[0], processes=2)]
        others += [replace(self, fp32=1 - self.fp32)] if Cpu().fastest_precision() == "bf16" else []
        return [*(replace(self, micro=size) for size in sizes), *others]


@dataclass(frozen=True)
class Result:
    """The time and peak memory of one run."""

    seconds: float
    gigabytes: float
    rate: float | None = None
    """The machine's matrix rate, just before the run and just after, whichever is higher."""
    operations: int | None = None
    parts: dict[str, float] | None = None
    """instep's seconds, by what took them."""
    phases: dict[str, float] | None = None
    """The same seconds, by the phase of a step that samples."""


def run(setting: Setting | Path | None, options: argparse.Namespace, folder: Path) -> Result:
    """Measure one run of a peer, of instep in another checkout, or of this one if `setting` is None."""
    rate = None
    with tempfile.TemporaryDirectory() as out:
        common = ["--model", options.model, "--data", folder / "rows.jsonl", "--steps", options.steps, "--out", out]
        common += ["--lora-rank", options.lora_rank] if options.lora_rank else []
        common += ["--teacher", options.teacher] if options.workload in ("distill", "on_policy") else []
        if not isinstance(setting, Setting):
            command = "distill" if options.workload == "on_policy" else options.workload
            flags = [*WORKLOADS[options.workload].flags, "--batch-size", BATCH]
            flags += ["--reward", folder / "reward"] if options.workload == "ppo" else []
            rate = matmul_rate()
            checkout = setting and {"PYTHONPATH": f"{setting}:{setting / 'src'}", "PYTHONSAFEPATH": "1"}
            measured = measure([sys.executable, "-m", "benchmarks.training_instep", command, *common, *flags], checkout)
            rate = max(rate, matmul_rate())
        else:
            python = peer_python("trl-ppo", *TRL_WITH_PPO) if setting.trainer == "ppo" else peer_python("trl", *TRL)
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            launcher = [*launcher, "--nproc-per-node", str(setting.processes)] if setting.processes > 1 else []
            precision = "fp32" if setting.fp32 else Cpu().fastest_precision()
            flags = ["--trainer", setting.trainer, "--micro", setting.micro, "--precision", precision]
            allocator = PEER_ALLOCATOR if setting.allocator else None
            measured = measure([python, *launcher, HERE / "training_peer.py", *common, *flags], allocator)
    found = json.loads(measured.stdout.splitlines()[-1])
    result = Result(
        found["seconds"], measured.peak_bytes / 1e9, rate, *map(found.get, ("operations", "parts", "phases"))
    )
    print(
        f"{setting or 'instep'!s:42} {result.seconds:6.1f} s {result.gigabytes:5.2f} GB  {found['tokens']:,} tokens, "
        f"mean loss {statistics.mean(found['losses']):.3f}",
        flush=True,
    )
    return result


def write_reward_model(model: str, folder: Path) -> None:
    """Write a reward model. Its head is random, as the peer's is. Time does not depend on what the scores mean."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="sft")
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples" / "questions.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for distill and on_policy")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--lora-rank", type=int, default=0, help="on both sides; not for ppo")
    parser.add_argument("--characters", type=int, nargs=2, metavar="N", help="the range of a conversation's length")
    parser.add_argument("--no-trainer", action="store_true", help="leave transformers' Trainer out")
    parser.add_argument("--search", action="store_true", help="find each peer's fastest setting first")
    parser.add_argument(
        "--trl", nargs="+", default=[], metavar="NAME=N", help="micro, processes, allocator and fp32 (0 or 1)"
    )
    parser.add_argument("--trainer", nargs="+", default=[], metavar="NAME=N")
    parser.add_argument("--before", type=Path, help="a built checkout of an earlier instep, to time as a further peer")
    options = parser.parse_args()
    if options.lora_rank and options.workload == "ppo":
        parser.error("the peer's PPO is only set up to train all weights")

    if options.characters and options.workload not in ("sft", "distill"):
        parser.error("--characters chooses the rows of sft and distill only")

    workload = WORKLOADS[options.workload]
    rows = list(islice(workload.rows(options.data, *options.characters or ()), workload.rows_per_step * options.steps))
    if len(rows) < workload.rows_per_step * options.steps:
        parser.error(f"{options.data} has {len(rows)} fitting rows, which is fewer than {options.steps} steps take")
    peers = [Setting(options.workload, workload.micro, allocator=workload.allocator).changed(options.trl)]
    if options.workload == "sft" and not (options.lora_rank or options.no_trainer):
        peers.append(Setting("trainer", 2).changed(options.trainer))
    cpu, versions = Cpu(), ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"{options.workload}: {cpu.chip()}, {cpu.fastest_precision()}; {versions}; {options.steps} steps of {BATCH}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if options.workload == "ppo":
            write_reward_model(options.model, folder / "reward")
        results: dict[Setting | Path | None, list[Result]] = {None: []}
        if options.before:
            results[options.before.resolve()] = []
        for peer in peers:
            tried = {setting: run(setting, options, folder) for setting in peer.neighbours() if options.search}
            fastest = min(tried, key=lambda setting: tried[setting].seconds, default=peer)
            results[fastest] = [tried[fastest]] if tried else []
        for repeat in range(options.repeats):  # in turns, so that a slow spell of the machine hits all alike
            for setting, own in results.items():
                if len(own) == repeat:
                    own.append(run(setting, options, folder))

    print("\n| trainer | seconds | peak GB | instep's speed | instep's memory |\n|---|---|---|---|---|")
    for setting, own in results.items():
        pairs = list(zip(own, results[None], strict=True))
        cells = [spread([r.seconds for r in own], 1), spread([r.gigabytes for r in own], 2)]
        cells.append(spread([theirs.seconds / ours.seconds for theirs, ours in pairs], 2) if setting else "")
        cells.append(spread([ours.gigabytes / theirs.gigabytes for theirs, ours in pairs], 2) if setting else "")
        print(f"| {setting or 'instep'} | {' | '.join(cells)} |")
    for split in ([r.parts for r in results[None]], [r.phases for r in results[None]]):
        percent = {
            name: spread([100 * own[name] / r.seconds for own, r in zip(split, results[None], strict=True)], 0)
            for name in split[0]
        }
        if percent:
            print("\nPercent of instep's time: " + ", ".join(f"{name} {share}" for name, share in percent.items()))
    if operations := results[None][0].operations:
        rates, shares = zip(
            *((r.rate / 1e9, 100 * operations / r.rate / r.seconds) for r in results[None]), strict=True
        )
        print(f"\n{operations / 1e12:.1f} TFLOP are necessary: {spread(shares, 0)}% of {spread(rates, 0)} GFLOP/s.")


if __name__ == "__main__":
    main()
