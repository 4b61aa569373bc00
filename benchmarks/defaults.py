"""What a recipe's default learning rate teaches, beside a third of it, three times it, and TRL's defaults.

    python -m benchmarks.defaults sft --data dolly.jsonl --out runs/defaults/sft --trl
    python -m benchmarks.defaults reward --data pairs.jsonl --out runs/defaults/reward --rates 1 3 9

All trials train on the same rows for the same steps. Half of the held-out rows choose the best rate, and the other half
judge it. A finished trial is kept in --out, so the same command continues. Other flags go to instep's command.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks import held_out, workloads
from benchmarks.peers import TRL, peer_python
from instep.workflows.intervals import mean_of, share_of

BATCH, GROUP = 16, 8
HERE = Path(__file__).resolve().parent
ROWS = {"sft": workloads.conversations, "reward": workloads.pairs, "dpo": workloads.pairs, "grpo": workloads.prompts}
Trial = dict[str, Any]


class Trials:
    """The trainings of one recipe on one split of the data."""

    def __init__(self, options: argparse.Namespace, flags: list[str]) -> None:
        self._options, self._flags, self._folder = options, flags, options.out
        rows = list({json.dumps(row["prompt"]): row for row in ROWS[options.recipe](options.data)}.values())
        random.Random(0).shuffle(rows)
        trained = options.steps * (BATCH // GROUP if options.recipe == "grpo" else BATCH)
        if len(rows) < trained + options.held_out:
            sys.exit(f"{options.data} has {len(rows)} fitting rows. This takes {trained + options.held_out}.")
        self._held_out = rows[: options.held_out]
        self._folder.mkdir(parents=True, exist_ok=True)
        splits = {"held-out.jsonl": self._held_out, "train.jsonl": rows[options.held_out :][:trained]}
        files = {name: "".join(json.dumps(row) + "\n" for row in some) for name, some in splits.items()}
        files["trials.json"] = json.dumps([options.recipe, options.model, options.reward, flags])
        for name, text in files.items():
            if (path := self._folder / name).exists() and path.read_text() != text:
                sys.exit(f"{self._folder} holds trials on other rows or settings. Name another --out.")
        for name, text in files.items():
            (self._folder / name).write_text(text)

    def untrained(self) -> Trial:
        return self._kept("untrained", lambda out: {"lr": 0, **self._judge(self._options.model, out)})

    def instep(self, multiple: float) -> Trial:
        def train(out: Path) -> Trial:
            options = self._options
            flags = [] if multiple == 1 else ["--lr", f"{multiple * self.instep(1)['lr']:.2g}"]
            flags += ["--group-size", GROUP, *self._sampling()] if options.recipe == "grpo" else []
            flags += ["--eval-share", 0, "--batch-size", BATCH, *self._flags]
            _run(sys.executable, "-m", "instep", options.recipe, *self._common(out), *flags)
            return {"lr": yaml.safe_load((out / "config.yaml").read_text())["lr"], **self._judge(out / "model", out)}

        return self._kept(f"instep-{multiple:.2g}", train)

    def trl(self) -> Trial:
        def train(out: Path) -> Trial:
            python = self._options.trl_python or peer_python("trl", *TRL)
            _run(python, HERE / "defaults_trl.py", self._options.recipe, *self._common(out))
            return {**json.loads((out / "settings.json").read_text()), **self._judge(out / "model", out)}

        return self._kept("trl", train)

    def _common(self, out: Path) -> list[Any]:
        options = self._options
        return [
            "--model",
            options.model,
            "--data",
            self._folder / "train.jsonl",
            "--steps",
            options.steps,
            "--out",
            out,
        ]

    def _sampling(self) -> list[Any]:
        return ["--reward", self._options.reward, "--max-new-tokens", 64, "--temperature", 1]

    def _kept(self, name: str, make: Any) -> Trial:
        result = self._folder / f"{name}.json"
        if not result.exists():
            with tempfile.TemporaryDirectory(dir=self._folder) as out:
                result.write_text(json.dumps(make(Path(out))))
        return json.loads(result.read_text())

    def _judge(self, model: Any, out: Path) -> Trial:
        recipe = self._options.recipe
        if recipe == "grpo":
            data, replies = self._folder / "held-out.jsonl", out / "replies.jsonl"
            _run(sys.executable, "-m", "instep", "generate", model, "--data", data, "--out", replies, *self._sampling())
            return {"reward": [json.loads(line)["reward"] for line in replies.read_text().splitlines()]}
        if recipe == "sft":
            return {"loss": held_out.token_losses(model, self._held_out)}
        if recipe == "reward":
            return held_out.ranking(held_out.score_margins(model, self._held_out))
        margins = held_out.log_prob_margins(model, self._held_out)
        if model == self._options.model:
            return {"margins": margins}
        return held_out.ranking(held_out.DPO_BETA * (np.array(margins) - self.untrained()["margins"]))


def _run(*words: Any) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)


def show(trials: dict[str, Trial]) -> None:
    """Print the table. The differences are paired by row, so they are sharper than the figures beside them."""
    default = trials["instep"]
    name = "reward" if "reward" in default else "loss"
    columns = ["trainer", "rate", f"{name}, choosing rows", f"{name}, judging rows", "less the default's"]
    columns += ["accuracy"] * ("right" in default)
    print(f"| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")
    for title, trial in trials.items():
        choosing, judging = (np.array(trial[name][start::2]) for start in (0, 1))
        difference = "" if trial is default else f"{mean_of(judging - default[name][1::2]):+.3f}"
        cells = [title, f"{trial['lr']:g}", f"{choosing.mean():.3f}", f"{judging.mean():.3f}", difference]
        cells += [f"{share_of(np.array(trial['right'][1::2])):.0%}"] if "right" in trial else []
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("recipe", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--held-out", type=int, default=200, metavar="ROWS")
    parser.add_argument("--rates", type=float, nargs="*", default=[1 / 3, 3], help="multiples of the default")
    parser.add_argument("--reward", default=f"{HERE}/digits.py:share", help="for grpo")
    parser.add_argument("--trl", action="store_true", help="also train with TRL, on its defaults; not for grpo")
    parser.add_argument("--trl-python", help="an interpreter that has TRL; by default one is made in .peers")
    options, flags = parser.parse_known_args()
    if options.trl and (flags or options.recipe == "grpo"):
        parser.error("--trl is for sft, reward and dpo on their defaults")

    trials = Trials(options, flags)
    found = {"untrained": trials.untrained()} if options.recipe in ("sft", "grpo") else {}
    for multiple in sorted({1, *options.rates}):
        found["instep" if multiple == 1 else f"instep, {multiple:.2g} times its rate"] = trials.instep(multiple)
    show(found | ({"TRL": trials.trl()} if options.trl else {}))


if __name__ == "__main__":
    main()
