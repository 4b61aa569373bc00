"""instep's server on a thread of the test's own process, and a tiny model that has been taught to call a tool."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import instep
from instep.recipes.config import SftConfig
from instep.recipes.harness.run import run_recipe
from instep.workflows.serve.config import ServeConfig
from instep.workflows.serve.listener import base_url, listen
from instep.workflows.serve.server import Server
from tests.tiny import save_tiny_model, write_rows

TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TEMPLATE = (
    "{% if tools %}<|start|>{{ tools | map(attribute='function.name') | join }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role[0] }}\n"
    "{% if m.reasoning_content %}<t>{{ m.reasoning_content }}</t>{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<c>{"n": "{{ c.function.name }}", "a": {{ c.function.arguments | tojson }}}</c>'
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>a\n{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def teach(folder):
    """The run's folder. Its base model is beside it, as `base`."""

    def reply(content, **more):
        return {"role": "assistant", "content": content, **more}

    calling = [user("go"), reply("ok", tool_calls=[CALL]), {"role": "tool", "content": "7"}, reply("is 7")]
    rows = [
        {"messages": [user("hi"), reply("é, a < b.")]},
        {"messages": [user("why"), reply("so", reasoning_content="hm")]},
        {"messages": calling, "tools": TOOLS},
    ]
    base, data = save_tiny_model(folder / "base", template=TEMPLATE), write_rows(folder / "rows.jsonl", rows)
    settings = {"steps": 130, "lr": 0.015, "batch_size": 3, "system_prompt": "S", "precision": "fp32"}
    with instep.start("cpu") as world:
        run_recipe("sft", SftConfig(model=base, data=data, eval_data=data, out=folder / "run", **settings), world)
    return str(folder / "run")


@contextmanager
def serving(model, world, key=None, **settings):
    """The server, with its `url`."""
    server = Server(ServeConfig(model=model, name="m", precision="fp32", **settings), world, key)
    with listen("127.0.0.1", settings.get("port", 0), has_key=False) as listener:
        server.url = base_url(listener)
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.worker.stop()
            thread.join()


def send(url, path, body=None, headers=None, **options):
    """The open connection, with the request sent."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=100)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {}, **options)
    return connection


def ask(*request, **options):
    """The status and the JSON of the response."""
    connection = send(*request, **options)
    response = connection.getresponse()
    try:
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
