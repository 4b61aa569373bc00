"""Time and memory of data preparation, beside TRL's on the same rows.

    python -m benchmarks.data                                    # instep at both sizes, TRL at the smaller
    python -m benchmarks.data --rows 100000 --trl-rows 100000

The rows are short generated conversations. Each side's time runs from its tokenizer being loaded to its tokens and
trained positions being ready on disk. Memory is the peak PSS of the whole process tree, imports included.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.peers import TRL, peer_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (
    "the of and to in is that it for on with as was by at from this are be or an not have which one all their there "
    "river market engine letter winter garden number story window music answer question country history science "
    "explain compare describe measure remember carefully quickly usually because although between without"
)


def write_rows(path: Path, count: int) -> None:
    """Conversations of one exchange, or in one row of five of two, with numbers so that no two are alike."""
    draw = random.Random(0)
    # As in real text, a few words are everywhere and most are rare (Zipf's law).
    common = WORDS.split()
    words = common + ["".join(draw.choices(common, k=2)) + draw.choice(common)[:3] for _ in range(50_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def sentence(least: int, most: int) -> str:
        text = " ".join(draw.choices(words, cum_weights=weights, k=draw.randint(least, most)))
        return f"{text.capitalize()} {draw.randrange(10**5)}."

    with path.open("w") as file:
        for row in range(count):
            turns = []
            for _ in range(1 if row % 5 else 2):
                turns += [
                    {"role": "user", "content": sentence(3, 10)},
                    {"role": "assistant", "content": sentence(6, 22)},
                ]
            file.write(json.dumps({"messages": turns}) + "\n")


def prepare_with_instep(path: str) -> None:
    from instep.data.chat.tokenizer import load_tokenizer
    from instep.data.config import DataConfig
    from instep.data.prepare import prepare
    from instep.model_source import find_model

    config = DataConfig(model=MODEL, data=(path,))
    tokenizer = load_tokenizer(find_model(MODEL), config)
    start = time.perf_counter()
    prepared = prepare(config, tokenizer, seed=0)
    seconds = time.perf_counter() - start
    trained = prepared.train.trained_counts.sum() + prepared.held_out.trained_counts.sum()
    print(json.dumps({"seconds": seconds, "trained": int(trained)}))


def run(label: str, rows: int, command: list[object], env: dict[str, str]) -> float:
    measured = measure(command, env)
    result = json.loads(measured.stdout.splitlines()[-1])
    print(
        f"{label:26}{rows:>10,}{result['seconds']:>9.2f}{result['seconds'] / rows * 1e6:>9.1f}"
        f"{measured.peak_bytes / 1e9:>9.2f}{result['trained']:>16,}",
        flush=True,
    )
    return result["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--trl-rows", type=int, nargs="*", default=[100_000], help="the sizes at which to run TRL too")
    parser.add_argument("--trl-processes", type=int, nargs="+", default=[1, 2], help="dataset_num_proc values to try")
    parser.add_argument("--prepare", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prepare:
        prepare_with_instep(arguments.prepare)
        return

    print(f"{'':26}{'rows':>10}{'seconds':>9}{'us/row':>9}{'peak GB':>9}{'trained tokens':>16}")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "rows.jsonl")
            write_rows(path, rows)
            command = [sys.executable, "-m", "benchmarks.data", "--prepare", path]
            ours = run("instep", rows, command, {"INSTEP_CACHE": scratch})
            run("instep, second start", rows, command, {"INSTEP_CACHE": scratch})
            if rows in arguments.trl_rows:
                script = [peer_python("trl", *TRL), Path(__file__).with_name("data_trl.py"), MODEL, path]
                theirs = min(
                    run(f"TRL, dataset_num_proc={n}", rows, [*script, n], {"HF_DATASETS_CACHE": f"{scratch}/trl{n}"})
                    for n in arguments.trl_processes
                )
                print(f"instep is {theirs / ours:.1f} times as fast as TRL's best")


if __name__ == "__main__":
    main()
