"""`chat --tools`, with a model whose replies are scripted."""

import io
import sys
from types import SimpleNamespace

import pytest
import transformers

import instep
from instep.cli.main import run
from instep.data.chat.template import CHATML_TEMPLATE
from instep.rl.tools import Toolbox
from instep.workflows.chat_model import ChatModel
from tests.tiny import ARCHITECTURES, save_tiny_model

TOOLS = '''
from os.path import join


def _log(text):
    print(text)


def divide(a: int, b: int) -> dict:
    """Divide two numbers.

    Args:
        a: The first.
        b: The second.
    """
    _log("dividing")
    return {"quotient": a / b}


async def leave() -> str:
    """Leave."""
    raise SystemExit(3)
'''


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "tools.py").write_text(TOOLS)


@pytest.fixture
def chat(tmp_path, monkeypatch):
    """Runs the command on lines and the model's replies, and gives the prompts that the model got."""

    def chat(lines, replies, *flags, positions=4096):
        config, prompts, replies = ARCHITECTURES["llama"](), [], iter(replies)
        config.max_position_embeddings = positions
        model = save_tiny_model(tmp_path / "model", template=CHATML_TEMPLATE.replace("im_", ""), config=config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)

        def sample(requests, sampling, on_token):
            prompts.append(tokenizer.decode(requests[0].prompt_ids))
            for token in tokenizer.encode(next(replies)):
                on_token(token)
            return [[SimpleNamespace(ended=True)]]

        monkeypatch.setattr(ChatModel, "load_sampler", lambda *arguments: SimpleNamespace(sample=sample))
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        assert run(["chat", model, "--device", "cpu", "--max-new-tokens", "99", "--tools", *flags]) == 0
        return prompts

    return chat


def test_calls_are_run_and_their_results_and_errors_go_back_to_the_model(chat, capsys):
    calls = [("divide", '{"a": 1, "b": 4}'), ("divide", '{"a": 1, "b": 0}'), ("divide", "{}"), ("leave", "{}")]
    calling = "\n".join(call(*each) for each in [*calls, ("join", "{}")])
    first, second = chat("Go\n", [calling, "Done"], "tools.py")
    assert '{"name": "divide", "description": "Divide two numbers."' in first and "_log" not in first
    assert second.startswith(first + calling + "<|end|>")
    results = [piece.partition("\n")[0] for piece in second.split("<tool_response>\n")[1:]]
    expected = ['{"quotient": 0.25}', "ZeroDivisionError", "missing 2 required", "SystemExit", "only divide, leave"]
    assert all(words in result for words, result in zip(expected, results, strict=True))
    output = capsys.readouterr()
    assert output.out == calling + "\nDone\n" and "dividing" in output.err and "divide gave" in output.err


def test_a_model_that_keeps_calling_is_stopped(chat, caplog):
    prompts = chat("Go\nHi\n", [call("leave", "{}")] * 2 + ["Hello"], "tools.py:leave", "--max-turns", "2")
    assert "divide" not in prompts[0] and "--max-turns 2" in caplog.text and "Go" not in prompts[2]


def test_an_exchange_is_forgotten_with_its_calls(chat):
    replies = [call("leave", "{}"), "Gone", "Hello"]
    last = chat("Go\n" + "x" * 300, replies, "tools.py:leave", positions=800)[-1]
    assert "xxx" in last and "tool_response" not in last and "Gone" not in last


def test_a_template_without_tools_is_refused(tiny):
    with pytest.raises(instep.InputError, match="no place for tools"):
        run(["chat", tiny, "--device", "cpu", "--tools", "tools.py"])


@pytest.mark.parametrize(
    ("source", "names", "words"),
    [
        ("", ["none.py"], "not a file"),
        ("", ["other.py"], "defines no function"),
        ("", ["tools.py:divid"], "Did you mean divide"),
        ("def (", ["other.py"], "SyntaxError"),
        ("def bare(a): pass", ["other.py"], "Can't describe bare"),
        (TOOLS, ["tools.py", "other.py:leave"], "Two tools are named leave"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_tool_is_refused(tmp_path, source, names, words):
    (tmp_path / "other.py").write_text(source)
    with pytest.raises(instep.InputError, match=words):
        Toolbox.load(names)
