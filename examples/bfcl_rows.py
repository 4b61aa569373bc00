"""Join the Berkeley Function Calling Leaderboard's requests to their answers, as conversations to train and score on.

    python examples/bfcl_rows.py REQUESTS ANSWERS

Every fifth row goes to held-out.jsonl, and the rest to train.jsonl.
"""

import json
import sys


def first_choice(value):
    """An accepted value: the first of each argument's, and none for an argument that may be left out."""
    if isinstance(value, dict):
        return {key: first_choice(choices[0]) for key, choices in value.items() if "" not in choices}
    return [first_choice(item) for item in value] if isinstance(value, list) else value


def row_of(request, answer):
    [(name, choices)] = answer["ground_truth"][0].items()
    reply = {"role": "assistant", "tool_calls": [{"name": name, "arguments": first_choice(choices)}]}
    messages = [*request["question"][0], reply]
    return {"messages": messages, "tools": request["function"], "ground_truth": answer["ground_truth"]}


def main(requests_path, answers_path):
    with open(requests_path, encoding="utf-8") as requests, open(answers_path, encoding="utf-8") as answers:
        rows = list(map(row_of, map(json.loads, requests), map(json.loads, answers)))
    with open("train.jsonl", "x") as train, open("held-out.jsonl", "x") as held_out:
        for number, row in enumerate(rows):
            print(json.dumps(row), file=train if number % 5 else held_out)


if __name__ == "__main__":
    main(*sys.argv[1:])
