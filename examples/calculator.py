"""Teach SmolLM2-135M to use a calculator on products of three-digit numbers.

python examples/calculator.py --out runs/calculator

A short warm start on small products shows how a call is written, in a third of its replies. GRPO then rewards only
the right product, so the model has to find out for itself that the large ones need the calculator.
"""

import argparse
import random
from pathlib import Path

from transformers.utils import get_json_schema

import instep

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--held-out", type=int, default=100)
arguments = parser.parse_args()


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def question(a, b):
    return {"prompt": f"What is {a} times {b}?", "answer": str(a * b)}


def demonstration(a, b, calls):
    turns = [{"role": "user", "content": question(a, b)["prompt"]}]
    if calls:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    return {
        "messages": [*turns, {"role": "assistant", "content": f"It is {a * b}."}],
        "tools": [get_json_schema(multiply)],
    }


def show_accuracy(stage, model, **tools):
    """At temperature 1, as GRPO samples."""
    replies = instep.generate(model, data=held_out, reward="number", temperature=1.0, max_new_tokens=64, **tools)
    print(f"{stage}: {replies.reward:.0%}", flush=True)


generator = random.Random(0)
small = [(generator.randrange(2, 100), generator.randrange(2, 100)) for _ in range(96)]
large = generator.sample([(a, b) for a in range(100, 1000) for b in range(a, 1000)], 1000 + arguments.held_out)
training, held_out = ([question(a, b) for a, b in part] for part in (large[:1000], large[1000:]))

warm = instep.sft(
    model=arguments.model,
    data=[demonstration(a, b, calls=number % 3 == 0) for number, (a, b) in enumerate(small)],
    out=arguments.out / "warm",
    batch_size=6,
    lr=2e-4,
)
show_accuracy("after the warm start, without the tool", warm.model)
show_accuracy("after the warm start", warm.model, tools=[multiply])

tuned = instep.grpo(
    model=warm.model,
    data=training,
    out=arguments.out / "grpo",
    tools=[multiply],
    reward="number",
    max_turns=2,
    max_new_tokens=64,
    steps=arguments.steps,
    lr=2e-5,
    eval_share=0,
)
show_accuracy("after GRPO", tuned.model, tools=[multiply])
show_accuracy("after GRPO, without the tool", tuned.model)
