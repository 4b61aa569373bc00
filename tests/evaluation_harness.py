"""lm-evaluation-harness on rows of GSM8K, through `instep serve` and through its own transformers back end.

    python -m tests.evaluation_harness gsm8k_test.jsonl

One task writes answers, and one scores the right answer against a wrong one. Exits with 1 if the back ends differ.
"""

import argparse
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import lm_eval.tasks
import numpy as np

import instep
from tests.serving import serving
from tests.tiny import write_rows


def tasks(file, length):
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file}}, "test_split": "test"}
    common["doc_to_text"] = "Question: {{question}}\nAnswer:"
    written = {
        "task": "written",
        "output_type": "generate_until",
        "doc_to_target": "{{number}}",
        "generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": length},
        "metric_list": [{"metric": "exact_match"}],
    }
    chosen = {"task": "chosen", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    return [common | written, common | chosen | {"metric_list": [{"metric": "acc"}]}]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help='JSON lines with "question" and "answer"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=6)
    parser.add_argument("--max-new-tokens", type=int, default=16)
    arguments = parser.parse_args()
    rows = []
    for row in map(json.loads, islice(arguments.gsm8k.read_text().splitlines(), arguments.rows)):
        number = row["answer"].rpartition("#### ")[2].replace(",", "")
        rows.append({"question": row["question"], "number": number, "choices": [number, str(int(number) + 1)]})

    with tempfile.TemporaryDirectory() as folder, instep.start("cpu") as world:
        file = write_rows(Path(folder, "rows.jsonl"), rows)

        def evaluate(back_end, settings, **options):
            own = tasks(file, arguments.max_new_tokens)
            manager = lm_eval.tasks.TaskManager(include_defaults=False)
            found = lm_eval.simple_evaluate(back_end, settings, own, task_manager=manager, bootstrap_iters=0, **options)
            written, chosen = (
                sorted(found["samples"][name], key=lambda row: row["doc_id"]) for name in ("written", "chosen")
            )
            matched, right = found["results"]["written"]["exact_match,none"], found["results"]["chosen"]["acc,none"]
            print(f"{back_end}: exact match {matched}, accuracy {right}")
            return [row["resps"] for row in written], np.array([row["filtered_resps"] for row in chosen], float)

        with serving(arguments.model, world) as server:
            address = {"model": "m", "base_url": f"{server.url}/completions", "tokenizer": arguments.model}
            texts, scores = evaluate("local-completions", address, batch_size=arguments.rows)
        own = {"pretrained": arguments.model, "dtype": "float32"}
        own_texts, own_scores = evaluate("hf", own, device="cpu", batch_size=arguments.rows)
    same, gap = sum(map(list.__eq__, texts, own_texts)), np.abs(scores - own_scores).max()
    print(f"{same} of {len(rows)} replies are the same, such as {texts[0][0][0]!r}.")
    print(f"Log-likelihoods, and whether each choice is the greedy one, differ by at most {gap:.1e}.")
    return 0 if same == len(rows) and gap < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
