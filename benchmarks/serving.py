"""Sixteen clients of `instep serve` at once, beside the same requests one after another: python -m benchmarks.serving

It runs in fp32 and greedily. Exits with 1 if any reply differs, or if at once is not four times as fast in total.
"""

import argparse
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai

TARGET = 4.0
TOPICS = [
    *("rain", "tea", "chess", "bees", "glass", "rivers", "maps", "salt"),
    *("clocks", "owls", "bread", "tides", "silk", "comets", "bridges", "ink"),
]


def measure(client, tokens):
    def reply(topic, length=tokens):
        prompt = f"Here is a long essay about {topic}."
        [choice] = client.completions.create(model="m", prompt=prompt, temperature=0, max_tokens=length).choices
        return choice.text

    def timed(mapping):
        start = time.perf_counter()
        return list(mapping(reply, TOPICS)), time.perf_counter() - start

    with ThreadPoolExecutor(len(TOPICS)) as pool:
        list(pool.map(reply, TOPICS, [2] * len(TOPICS)))  # warms the server and the client up
        return timed(map), timed(pool.map)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=40, help="in each reply")
    arguments = parser.parse_args()
    flags = ["--name", "m", "--port", "0", "--precision", "fp32", "--device", arguments.device]
    command = [sys.executable, "-m", "instep", "serve", arguments.model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (url := re.search(r"http://\S+/v1", line := server.stderr.readline())):
                print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
            client = openai.OpenAI(base_url=url[0], api_key="none", max_retries=0)
            (alone, slow), (together, fast) = measure(client, arguments.tokens)
        finally:
            server.terminate()
    same = sum(one == other for one, other in zip(alone, together, strict=True))
    print(f"One after another: {slow:.1f} s. At once: {fast:.1f} s, which is {slow / fast:.1f} times as fast.")
    print(f"{same} of {len(TOPICS)} replies of up to {arguments.tokens} tokens are the same.")
    return 0 if same == len(TOPICS) and slow / fast >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
