"""`replies-1.jsonl` is what `instep generate` wrote with the flags below and `--limit 3`. Never write it again."""

import json
import shutil
from pathlib import Path

from tests.commands import in_process

HERE = Path(__file__).parent
FLAGS = [HERE / "format-1/base", "--data", HERE / "format-1/rows.jsonl", "--max-new-tokens", 4, "--temperature", 1]
FLAGS += ["--samples", 2, "--reward", "regex:[a-z]", "--precision", "fp32", "--device", "cpu", "--json"]


def test_it_is_continued(tmp_path):
    out = shutil.copy(HERE / "replies-1.jsonl", tmp_path / "replies.jsonl")
    before = out.read_bytes()
    figures = json.loads(in_process(None, ["generate", *FLAGS, "--out", out, "--limit", 4]))
    assert out.read_bytes().startswith(before) and before.count(b"\n") == 6 and figures["replies"] == 8
