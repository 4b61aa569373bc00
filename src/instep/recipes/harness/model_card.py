"""The README.md of an export: what the model is, how it was trained, and how to load it."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from instep.lm.record import ModelFindings
from instep.recipes.registry import find_recipe
from instep.text import counted
from instep.training.config import free_settings
from instep.training.run import metrics
from instep.training.run.record import RunRecord

_GENERATE = """\
from transformers import pipeline

chat = pipeline("text-generation", "PATH")
print(chat([{"role": "user", "content": "Hello!"}])[0]["generated_text"][-1]["content"])"""
_SCORE = """\
from transformers import AutoModelForSequenceClassification, AutoTokenizer

model, tokenizer = AutoModelForSequenceClassification.from_pretrained("PATH"), AutoTokenizer.from_pretrained("PATH")
turns = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}]
print(model(**tokenizer.apply_chat_template(turns, return_dict=True, return_tensors="pt")).logits.item())"""
_ADAPT = """\
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("PATH")"""
_ADAPT_SCORER = """\
from peft import AutoPeftModelForSequenceClassification

model = AutoPeftModelForSequenceClassification.from_pretrained("PATH", num_labels=1, pad_token_id={pad})"""


def write_model_card(folder: Path, record: RunRecord, log: Path, step: int, *, adapter: bool = False) -> None:
    """A card is uploaded with its model, so it names files without the folders that they were in."""
    found = record.findings_as(ModelFindings)
    scores = found.head == "score"
    base = record.settings["model"] if found.revision else _file_name(record.settings["model"])
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if scores else "text-generation",
        "tags": ["instep", record.command, *["lora"] * adapter],
        **({"base_model": base} if found.revision else {}),
    }
    kind = ("A LoRA adapter for a " if adapter else "A ") + ("reward model" if scores else "language model")
    method = find_recipe(record.command).algorithm().method
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    if adapter:
        usage = _ADAPT_SCORER.format(pad=found.pad_token_id) if scores else _ADAPT
    else:
        usage = _SCORE if scores else _GENERATE
    sections = [
        f"---\n{_listed(header)}\n---",
        f"# {kind}, trained by {method}",
        f"These are the weights after step {step:,} of a run of {counted(record.steps, 'step')}, made with "
        f"{versions}. The terms of the base model and of the training data apply to them.",
        f"## Use\n\n```python\n{usage}\n```",
        f"## Training\n\n```yaml\n{_listed(_settings(record, base))}\n```",
        _results(metrics.read(log), step),
    ]
    (folder / "README.md").write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")


def _listed(values: Mapping[str, Any]) -> str:
    """JSON values are YAML on one line, so no text of the user's can end the block that holds it."""
    return "\n".join(f"{name}: {json.dumps(value)}" for name, value in values.items())


def _file_name(value: Any) -> Any:
    if isinstance(value, list):
        return [_file_name(each) for each in value]
    return PurePath(value).name if isinstance(value, str) and not value.startswith("hf:") else value


def _settings(record: RunRecord, base: str) -> dict[str, Any]:
    settings = {"model": base, "revision": record.findings_as(ModelFindings).revision}
    free = free_settings(find_recipe(record.command).config_class())
    for name, value in record.settings.items():
        if name == "chat_template":  # it lies beside the card
            continue
        if name not in {*free, *settings, "from"}:
            settings[name] = _file_name(value) if name in record.contents else value
    settings["precision"] = record.precision
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _results(lines: list[metrics.Line], step: int) -> str:
    evaluations = [(line["step"], metrics.evaluation(line)) for line in lines if line["step"] <= step]
    at, last = next(((at, found) for at, found in reversed(evaluations) if found), (step, {}))
    if not last:
        return ""
    rows = [
        f"| {name} | {_number(lines[0].get(metrics.BEFORE_TRAINING + name))} | {_number(value)} |"
        for name, value in last.items()
    ]
    return "\n".join(["## Held-out results\n", f"| metric | before training | step {at:,} |", "|---|---|---|", *rows])


def _number(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, int | float) else ""
