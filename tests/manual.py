"""Runs the commands and snippets of a page of the manual, shrunk to a tiny model and two steps.

A fenced block is run unless `<!-- not run: reason -->` precedes it, and then only flags and syntax are checked.
So are commands that need a launcher or measure the machine. A block whose first line is a comment that ends in a
file's name is written to that file, and one marked `text` is output. instep's own server stands in for the one that
`instep verify` asks.
"""

import io
import re
import shlex
import shutil
import sys
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

import torch

import instep
from instep.cli.main import COMMANDS, run
from instep.config import parser
from tests.recipes.export.gguf_kit import save_family
from tests.serving import serving
from tests.tiny import conversations, pairs, save_tiny_model, write_rows

ROOT = Path(__file__).parent.parent
PROGRAM = r"(?:instep|examples/slurm\.sbatch)"
BLOCK = re.compile(r"^(?P<excuse><!-- not run: .+ -->\n+)?```(?P<language>\w*)\n(?P<text>(?:.*\n)*?)```", re.M)
COMMAND = re.compile(rf"(?P<before>^|.*\s){PROGRAM} +(?P<words>(?:{'|'.join(COMMANDS)}|--version|--help)(?:\s.*)?)$")
HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen|meta-llama|google|mistralai|facebook)/[\w.-]+")
ONLY_CHECKED = ("bench", "doctor", "ray")
HARDWARE = ("processes", "max_restarts", "max_memory", "device", "log_to")
AT_MOST = {"max_new_tokens": 4, "limit": 2, "max_length": 400}
STEPS = 2


class Workspace:
    """The files that pages take for granted. The runs among them are trained when a page first names them."""

    def __init__(self, folder, page):
        self.folder, self.model, self.at_most = folder, folder / "tiny", AT_MOST
        if page.name == "tool-calling.md":  # GGUF needs a tokenizer with merges, and the tools need room
            self.model, self.at_most = folder / "tiny-gguf", AT_MOST | {"max_length": 1024}
            save_family(self.model, "smollm", max_position_embeddings=1024)
        if not (folder / "tiny").exists():
            save_tiny_model(folder / "tiny")
            write_rows(folder / "chats.jsonl", conversations(12))
            write_rows(folder / "pairs.jsonl", pairs(24))
            write_rows(folder / "prompts.jsonl", [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(12)])

    def provide_runs(self, text):
        written = re.findall(r"""(?:--out |out=["'])(runs/[\w-]+)""", text)
        for name in set(re.findall(r"\bruns/[\w-]+", text)) - set(written):
            if not Path(name).exists():
                shutil.copytree(self._trained(name), name)

    def _trained(self, name):
        command = next((kind for kind in ("reward", "dpo") if kind in name), "sft")
        rank = 4 if "lora" in name else 0
        out = self.folder / f"{command}-{rank}"
        if not out.exists():
            getattr(instep, command)(model=self.folder / "tiny", data="rows", out=out, lora_rank=rank, progress=False)
        return out

    def shrunk(self, config_class, settings):
        known = {field.name: field for field in fields(config_class)}
        settings = {name: value for name, value in settings.items() if name not in HARDWARE}
        if "model" not in known and "models" not in known:  # fit, and the commands that load no model
            return settings
        limited = settings if config_class.__name__ == "EvalConfig" else known  # whose defaults are its run's
        for name in self.at_most.keys() & limited.keys():
            settings[name] = min(settings.get(name) or self.at_most[name], self.at_most[name])
        if settings.get("eval_reward") and "eval_max_new_tokens" in known:
            settings["eval_max_new_tokens"] = AT_MOST["max_new_tokens"]
        for name in {"data", "eval_data", "sft_data"} & settings.keys():
            settings[name] = tuple(self._rows(config_class, name, given) for given in settings[name])
        if not any(str(given).startswith("examples/") for given in settings.get("data", ())):
            settings.pop("columns", None)
        if "steps" in known:
            settings |= {"steps": STEPS + bool(settings.get("from_")), "epochs": None}
            settings["batch_size"] = 2 * settings.get("group_size", 8) if "group_size" in known else 8
            if "out" in known and not settings.get("eval_data"):
                settings["eval_share"] = 0.2
            if config_class.__name__ == "SftConfig":
                settings.setdefault("keep_best", "loss")
            if Path(settings.get("out", "nowhere")).exists():  # the page shows another way to make it
                settings["start_over"] = True
        for name, field in known.items():
            if (section := field.metadata.get("section")) and settings.get(name):
                small = self.shrunk(section, settings[name])
                settings[name] = {key: small[key] for key in settings[name] if key in small and key != "epochs"}
        return settings

    def _rows(self, config_class, setting, given):
        if Path(given).exists():
            return given
        kind = config_class.__name__.removesuffix("Config").lower()
        if setting != "sft_data" and kind in ("ppo", "grpo", "compare"):
            return str(self.folder / "prompts.jsonl")
        return str(self.folder / ("chats.jsonl" if kind == "sft" or setting == "sft_data" else "pairs.jsonl"))


def run_page(world, page, shared, folder):
    """Run a page, and return what was printed and how many commands and snippets ran."""
    workspace = Workspace(shared, page)
    layered = parser._layered
    ran = 0
    for path in shared.glob("*.jsonl"):
        shutil.copy(path, folder)
    shutil.copy(shared / "tiny/config.json", folder)
    (folder / "examples").symlink_to(ROOT / "examples")
    # What the fragments of the library's pages leave to the reader.
    names = {"instep": instep, "torch": torch, "world": world, "model": torch.nn.Linear(1, 1), "rows": range(4)}
    names["loss"] = lambda model, batch: model(torch.ones(len(batch), 1)).sum()

    def shrinking(config_class, *sources):
        settings, missing = layered(config_class, *sources)
        return workspace.shrunk(config_class, settings), missing

    text = HUB_NAME.sub(str(workspace.model), page.read_text())
    with chdir(folder), redirect_stdout(io.StringIO()) as printed, patch.object(sys, "path", ["", *sys.path]):
        for block in BLOCK.finditer(text):
            try:
                with patch.object(parser, "_layered", shrinking):
                    ran += _run_block(block, workspace, names, check=lambda words: _check(words, layered))
            except (Exception, SystemExit) as error:
                raise AssertionError(f"{page.name}: {error!r}, in:\n{block[0]}") from error
    return printed.getvalue(), ran


def _run_block(block, workspace, names, check):
    text = block["text"]
    ran = 0
    if block["language"] in ("python", "yaml") and (file := re.match(r"#.*?([\w-]+\.(?:py|yaml))\n", text)):
        Path(file[1]).write_text(text)
    if block["language"] == "python":
        code = compile(text, "<the manual>", "exec")
        if not block["excuse"]:
            workspace.provide_runs(text)
            exec(code, names)
        return not block["excuse"]
    if block["language"] == "text":
        return 0
    for line in text.replace("\\\n", " ").splitlines():
        if line.startswith("#") or not (found := COMMAND.match(line)):
            continue
        words = shlex.split(re.sub(r"(@|--step )\d+", rf"\g<1>{STEPS}", found["words"]), comments=True)
        words = list(takewhile(lambda word: word not in ("|", ">", "&", "&&"), words))
        piped = re.fullmatch(r"(?:echo (.*) \| )?", found["before"])
        workspace.provide_runs(line)
        if block["excuse"] or not piped or words[0] in ONLY_CHECKED or "..." in words:
            check([word for word in words if word not in ("...", "ray")])
        else:
            typed = io.StringIO((piped[1] or "Hello").strip("'\"") + "\n")
            with patch.object(sys, "stdin", typed), _with_server(words, names["world"]) as words:
                _call(words)
            ran += 1
    return ran


@contextmanager
def _with_server(words, world):
    if words[0] != "verify":
        yield words
        return
    with serving(words[1], world) as server:
        at = words.index("--url") + 1
        yield [*words[:at], server.url, *words[at + 1 :]]


def _check(words, layered):
    with patch.object(parser, "_layered", layered):
        _call([*words, "--print-config"])


def _call(words):
    with suppress(_Finished), patch("argparse.ArgumentParser.exit", side_effect=_Finished):
        assert run(words) == 0


class _Finished(Exception):
    """In place of the exit after --help and --print-config."""
