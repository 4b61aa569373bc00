"""The model card, an export's README.md: what the model is, how it was trained, and how to load it."""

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
    """Write the card into `folder`. It is uploaded with its model, so it names files without their folders."""
    found = record.findings_as(ModelFindings)
    is_reward_model = found.head == "score"
    base = record.settings["model"] if found.revision else _file_name(record.settings["model"])
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward_model else "text-generation",
        "tags": ["instep", record.command, "lora"] if adapter else ["instep", record.command],
    }
    if found.revision:
        header["base_model"] = base
    kind = ("A LoRA adapter for a " if adapter else "A ") + ("reward model" if is_reward_model else "language model")
    method = find_recipe(record.command).algorithm().method
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    if adapter:
        usage = _ADAPT_SCORER.format(pad=found.pad_token_id) if is_reward_model else _ADAPT
    else:
        usage = _SCORE if is_reward_model else _GENERATE
    sections = [
        f"---\n{_as_yaml(header)}\n---",
        f"# {kind}, trained by {method}",
        f"These are the weights after step {step:,} of a run of {counted(record.steps, 'step')}, made with "
        f"{versions}. The terms of the base model and of the training data apply to them.",
        f"## Use\n\n```python\n{usage}\n```",
        f"## Training\n\n```yaml\n{_as_yaml(_settings(record, base))}\n```",
        _results(metrics.read(log), step),
    ]
    (folder / "README.md").write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")


def _as_yaml(values: Mapping[str, Any]) -> str:
    """The values as YAML. Each is JSON on one line, so that no text of the user's can end the block that holds it."""
    return "\n".join(f"{name}: {json.dumps(value)}" for name, value in values.items())


def _file_name(value: Any) -> Any:
    if isinstance(value, list):
        return [_file_name(each) for each in value]
    return PurePath(value).name if isinstance(value, str) and not value.startswith("hf:") else value


def _settings(record: RunRecord, base: str) -> dict[str, Any]:
    settings = {"model": base, "revision": record.findings_as(ModelFindings).revision}
    free = free_settings(find_recipe(record.command).config_class())
    for name, value in record.settings.items():
        if name not in {*free, *settings, "from", "chat_template"}:  # the template lies beside the card
            settings[name] = _file_name(value) if name in record.contents else value
    settings["precision"] = record.precision
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _results(lines: list[metrics.Line], step: int) -> str:
    """The table of the last evaluation up to `step`, or nothing if there was none."""
    evaluated = [line for line in lines if line["step"] <= step and metrics.evaluation(line)]
    if not evaluated:
        return ""
    at = evaluated[-1]["step"]
    rows = [
        f"| {name} | {_number(lines[0].get(metrics.BEFORE_TRAINING + name))} | {_number(value)} |"
        for name, value in metrics.evaluation(evaluated[-1]).items()
    ]
    return "\n".join(["## Held-out results\n", f"| metric | before training | step {at:,} |", "|---|---|---|", *rows])


def _number(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, int | float) else ""
