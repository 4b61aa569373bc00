"""Run folders of release 0.1.0, which kept no ledger. Their own files are told by name, contents and age."""

import json
import re
from contextlib import suppress
from pathlib import Path

from instep.ledger import WEIGHTS, is_log
from instep.training.checkpoint import format as stored

_MODEL_FILE = re.compile(
    r"(adapter/)?((adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|instep)\.json|tokenizer\.model|merges\.txt|README\.md"
    r"|chat_template\.jinja|additional_chat_templates/\w+\.jinja)"
)
_CHECKPOINT_FILE = re.compile(r".+\.(weights|optimizer|average)\.safetensors|state\.json|manifest(\.json|-\d+)")
_SECONDS_AFTER_THE_WEIGHTS = 5
"""An export's last files follow its weights at once, and its card precedes them. What is newer has been edited."""


def has_run_here(folder: Path) -> bool:
    """Whether a job has worked in the folder. A config.yaml alone does not show that, since users copy them."""
    with suppress(OSError, ValueError, TypeError):
        if {"launch", "starts"} & dict(json.loads((folder / "status.json").read_bytes())).keys():
            return True
    return bool(stored.saved_steps(folder / "checkpoints"))


def outputs(folder: Path, exports: tuple[str, ...]) -> dict[str, list[Path]]:
    """The files that the release wrote, by the names of their outputs. The record, which marks a run, comes last."""
    found = {name: [folder / name] for name in ("status.json", "reference.safetensors")}
    for path in (folder / "metrics.jsonl", folder / "samples.jsonl"):
        if path.is_file() and is_log(path):
            found[path.name] = [path]
    for path in (*folder.glob("profile/rank-*.json"), *folder.glob("tensorboard/events.out.tfevents.*")):
        found[str(path.relative_to(folder))] = [path]
    found["tokenizer"] = _model_files(folder / "tokenizer")
    steps = [path for path in folder.glob("exports/*") if re.fullmatch(r"step-\d+(-average)?", path.name)]
    for path in (*(folder / name for name in exports), *steps):
        found[str(path.relative_to(folder))] = _unedited(_model_files(path))
    found["config.yaml"] = [folder / "config.yaml"]
    return {name: paths for name, paths in found.items() if paths and all(map(Path.is_file, paths))}


def tidy(checkpoints: Path) -> None:
    """Deal with the saves that a kill caught, under the hidden names that the release gave them."""
    for path in checkpoints.glob(".step-*"):
        if not re.fullmatch(r"\.step-\d+\.(partial|replaced|removed)", path.name) or path.is_symlink():
            continue
        if path.suffix == ".replaced" and not (folder := path.with_name(path.stem[1:])).exists():
            path.rename(folder)
        elif any(path.glob("*.optimizer.safetensors")):
            for file in path.iterdir():
                if _CHECKPOINT_FILE.fullmatch(file.name):
                    file.unlink()
            with suppress(OSError):
                path.rmdir()


def _model_files(folder: Path) -> list[Path]:
    return [
        path for path in folder.rglob("*") if path.is_file() and _MODEL_FILE.fullmatch(str(path.relative_to(folder)))
    ]


def _unedited(paths: list[Path]) -> list[Path]:
    written = max((path.stat().st_mtime for path in paths if path.suffix == WEIGHTS), default=0)
    return [
        path for path in paths if path.stat().st_mtime <= written + _SECONDS_AFTER_THE_WEIGHTS * (path.suffix != ".md")
    ]
