"""`instep verify` against the real llama.cpp, as it should be and with each fault planted in it.

    python -m tests.llama_cpp RUN --right model-f16.gguf model-q8_0.gguf --stale earlier.gguf

The run must have learned to call tools, and llama-server must be on the PATH. Exits with 1 if a verdict is wrong.
"""

import argparse
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

import instep
from instep.workflows.chat_model import ChatModel
from instep.workflows.serve.listener import base_url, listen
from instep.workflows.verify.client import Client
from instep.workflows.verify.config import VerifyConfig
from instep.workflows.verify.probes import choose_probes
from instep.workflows.verify.run import verify
from tests.commands import Command
from tests.serving import ask


@contextmanager
def llama_server(file, *flags):
    with listen("127.0.0.1", 0, has_key=False) as free:
        url, port = base_url(free), free.getsockname()[1]

    def is_ready():
        with suppress(OSError):
            return ask(url, "/health")[0] == 200

    usual = ("--host", "127.0.0.1", "--port", port, "--parallel", 1, "--threads", torch.get_num_threads())
    with Command("--model", file, "--ctx-size", 2048, "--no-warmup", *usual, *flags, launcher=["llama-server"]) as job:
        assert job.wait_until(is_ready, pause=0.2), job.stderr
        yield url


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--right", nargs="+", required=True, help="GGUF files of the run's model")
    parser.add_argument("--stale", nargs="+", required=True, help="GGUF files with its tokenizer and other weights")
    parser.add_argument("--data", nargs="+", default=(), help="rows in place of those that the run held out")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    model, length = ChatModel(arguments.run), arguments.max_new_tokens
    template, file = model.tokenizer.template.sources["default"], arguments.right[-1]
    probes = choose_probes(model, arguments.data, {}, arguments.prompts, length)
    with llama_server(file) as url:
        client = Client(url, None, None)
        answers = (client.chat(probe.request, length) for probe in probes if probe.conversation.tools)
        called = next(answer for answer in answers if answer.message.get("tool_calls"))
    print("A parsed call:", called.message["tool_calls"][0]["function"], flush=True)

    right = True
    with tempfile.TemporaryDirectory() as folder, instep.start("cpu") as world:

        def given(name, text):
            Path(folder, name).write_text(text)
            return "--chat-template-file", Path(folder, name)

        cases = [
            *((None, each, ()) for each in arguments.right),
            ("wrong template", file, given("other", template.replace("assistant\\n", "assistant:\\n"))),
            ("doubled start token", file, given("doubled", "{{- bos_token }}" + template)),
            ("wrong stop token", file, ("--ignore-eos",)),  # with an end token from within a call, it hangs up
            *(("stale weights", each, given("own", template)) for each in arguments.stale),
        ]
        for planted, served, flags in cases:
            with llama_server(served, *flags) as url:
                number = 1 if planted else arguments.prompts
                config = VerifyConfig(
                    model=arguments.run, url=url, data=arguments.data, prompts=number, max_new_tokens=length
                )
                verdict = verify(config, world)
            found = {fault.name: fault.evidence for fault in verdict.faults}
            right &= (is_right := set(found) == {planted} - {None})
            print(f"\n{Path(served).name}, with {planted or 'nothing'} planted: {'right' if is_right else 'WRONG'}")
            print(*(f"  {name}: {text}" for name, text in (verdict.checks | found).items()), sep="\n", flush=True)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
