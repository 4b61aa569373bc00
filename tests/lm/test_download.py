"""Downloads from a stand-in for the Hub, which serves a tiny model in several files."""

import hashlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from instep.lm.hf import download
from instep.lm.hf.loading import load_model
from instep.model_source import find_model
from instep.units import format_bytes
from tests.adapters import assert_same_model
from tests.hearing import notices
from tests.tiny import tiny_model

COMMIT = "c" * 40


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The model's folder, and the names of the files that have been sent."""
    folder, sent = tmp_path / "published", []
    tiny_model().save_pretrained(folder, max_shard_size="40KB")

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.rpartition("/")[2]
            data = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if data else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(data)))
            self.send_header(
                *(("ETag", hashlib.sha256(data).hexdigest()) if data else ("X-Error-Code", "EntryNotFound"))
            )
            self.end_headers()
            return data

        def do_GET(self):
            sent.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield folder, sent
        server.shutdown()


def test_ranks_download_once_and_a_log_gets_plain_lines(published, capsys):
    folder, sent = published
    source, shards = find_model("someone/model"), sorted(folder.glob("*.safetensors"))
    capsys.readouterr()
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda _: download.fetch(source, [path.name for path in shards]), range(3)))
    first, last = capsys.readouterr().err.splitlines()
    size = format_bytes(sum(path.stat().st_size for path in shards))
    assert first.startswith("Downloading someone/model: 0")
    assert last == f"Downloading someone/model: {size} of {size}"

    assert_same_model(load_model(source), tiny_model())
    assert capsys.readouterr().err == ""
    assert [name for name in sorted(sent) if name.endswith(".safetensors")] == [path.name for path in shards]


def test_a_terminal_gets_a_bar(published, capsys, monkeypatch):
    source = find_model("someone/model")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    load_model(source)
    shown = capsys.readouterr().err
    assert "Downloading someone/model" in shown
    assert "━━━" in shown


def test_a_second_job_says_what_it_waits_for(published, monkeypatch):
    monkeypatch.setattr(download, "_LINE_SECONDS", 0.01)
    source = find_model("someone/model")
    with notices() as said, ThreadPoolExecutor(1) as second_job, download._taking_turns(source):
        loading = second_job.submit(load_model, source)
        while not said and not loading.done():
            time.sleep(0.01)
    assert said == ["Waiting for another process, which is downloading someone/model."]
    assert_same_model(loading.result(), tiny_model())
