"""OpenEnv's own starter environment, served on loopback, in a run of `grpo`. `make openenv` runs this."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import instep
from tests.rl.tool_task import TEMPLATE
from tests.tiny import read_metrics, save_tiny_model

MESSAGES = ("hi", "hello", "good evening")
ADAPTER = '''
from echo_env import EchoAction, EchoEnv

class Echo:
    def __init__(self):
        self.client = EchoEnv(base_url="http://127.0.0.1:PORT")

    def reset(self, **row):
        self.reward = 0.0
        return " " + self.client.reset().observation.echoed_message[:4]

    def say(self, text: str) -> str:
        """Have a text echoed.

        Args:
            text: What to say.
        """
        self.last = self.client.step(EchoAction(message=text)).observation
        self.reward = self.last.reward
        return self.last.echoed_message

def from_the_server(environments, **kwargs):
    return [environment.reward for environment in environments]
'''


@contextmanager
def serving(folder):
    """The port of the environment that `openenv init` writes. It takes one session, and rewards long messages."""
    subprocess.run([sys.executable, "-m", "openenv.cli", "init", "echo_env"], cwd=folder, check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "echo_env.server.app:app", "--fd", str(listener.fileno())]
        with subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as server:
            try:
                with socket.create_connection(listener.getsockname()) as probe:  # it answers once it is up
                    probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                    probe.settimeout(120)
                    assert b"200" in probe.recv(100)
                yield listener.getsockname()[1]
            finally:
                server.terminate()


def taught(folder, tool, argument, values, prompt):
    """A tiny model that calls the tool with one of the values."""
    functions = [{"name": tool, "arguments": {argument: value}} for value in values]
    rows = [
        {
            "messages": [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
                {"role": "tool", "content": function["arguments"][argument]},
                {"role": "assistant", "content": "Done"},
            ],
            "tools": [{"type": "function", "function": {"name": tool}}],
        }
        for function in functions
    ]
    model = save_tiny_model(folder / "tiny", template=TEMPLATE)
    return instep.sft(model=model, data=rows, out=folder / "taught", steps=200, lr=0.01, progress=False).model


def test_grpo_learns_from_an_openenv_server(tmp_path):
    model = taught(tmp_path, "say", "text", MESSAGES, "Go Echo")
    with serving(tmp_path) as port:
        (adapter := tmp_path / "adapter.py").write_text(ADAPTER.replace("PORT", str(port)))
        settings = {"environment": f"{adapter}:Echo", "reward": f"{adapter}:from_the_server", "tool_workers": 1}
        sizes = {"steps": 8, "batch_size": 16, "max_turns": 2, "max_new_tokens": 48, "lr": 0.002}
        instep.grpo(model=model, data=[{"prompt": "Go"}] * 2, out=tmp_path / "run", **settings, **sizes)
    first, *_, last = read_metrics(tmp_path / "run")
    print(f"reward {first['reward']:.2f} to {last['reward']:.2f}")
    assert first["tool_calls"] > 0.8 and first["reward"] < 0.8 < last["reward"]
    samples = [json.loads(line) for line in (tmp_path / "run/samples.jsonl").read_text().splitlines()]
    assert {"role": "tool", "name": "say", "tool_call_id": "call00001", "content": MESSAGES[-1]} in samples[-1][
        "messages"
    ]
