"""GRPO with a tool that takes 200 ms, beside TRL's. Each episode is one call and an answer.

Both start from one model that makes the call, under Qwen2.5's template, which TRL can parse. It is trained once, into
--start. TRL runs plain functions one after another and async ones together, so both kinds are timed.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from transformers.utils import get_json_schema

import instep
from benchmarks import slow_tool
from benchmarks.measure import measure
from benchmarks.peers import TRL, peer_python

_OPENINGS = ("I looked it up.", "Thanks for asking.", "Here is what I found.", "Good question.", "One moment.", "Sure.")
_CLOSINGS = ("Anything else?", "Have a nice day.", "Ask again tomorrow.", "I hope that helps.", "That is all I know.")


def train_start(model: str, out: Path, trl_python: Path) -> Path:
    """A model that calls the tool, and answers in one of many ways. A second call finds it finished."""
    find = (
        "import importlib.metadata as m; print(m.distribution('trl').locate_file('trl/chat_templates/qwen2_5.jinja'))"
    )
    template = measure([trl_python, "-c", find]).stdout.strip()
    generator, rows = random.Random(0), []
    for order in generator.sample(range(1000, 10_000), 64):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"order": order}}}
        answer = f"{generator.choice(_OPENINGS)} Your order is {slow_tool.status(order)}. {generator.choice(_CLOSINGS)}"
        turns = [
            {"role": "user", "content": f"Where is order {order}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": slow_tool.status(order)},
            {"role": "assistant", "content": answer},
        ]
        rows.append({"messages": turns, "tools": [get_json_schema(slow_tool.look_up)]})
    return instep.sft(model=model, data=rows, out=out, chat_template=template, batch_size=4, lr=2e-4).model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--start", type=Path, default=Path("runs/tools-benchmark"))
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--kinds", nargs="+", choices=slow_tool.TOOLS, default=list(slow_tool.TOOLS))
    parser.add_argument("--trl-python", type=Path, help="an interpreter that has TRL. By default one is installed")
    options = parser.parse_args()
    pythons = {"instep": sys.executable, "TRL": options.trl_python or peer_python("trl", *TRL)}
    start = train_start(options.model, options.start, Path(pythons["TRL"]))

    print(
        "| tool | side | seconds a step | calls an episode | sampled tokens an episode | speed |\n" + "|---" * 6 + "|"
    )
    for kind in options.kinds:
        found = {}
        for side, python in pythons.items():
            with tempfile.TemporaryDirectory() as folder:
                script, size = Path(__file__).with_name("tools_side.py"), (options.steps, options.batch_size)
                said = measure([python, script, side, start, Path(folder, "run"), kind, *size]).stdout
                found[side] = json.loads(said.splitlines()[-1])
        if min(own["calls"] for own in found.values()) < 0.5:
            raise SystemExit(f"The model in {options.start} seldom calls the tool, so this measures no tool: {found}")
        for side, own in found.items():
            figures = f"{own['seconds']:.1f} | {own['calls']:.2f} | {own['tokens']:.1f}"
            print(f"| {kind} | {side} | {figures} | {found['TRL']['seconds'] / own['seconds']:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
