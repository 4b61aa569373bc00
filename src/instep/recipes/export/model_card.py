"""The model card, an export's README.md: what the model is, how it was trained, and how to load it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from instep.lm.record import ModelFindings, Prompting
from instep.model_source import ADAPTER_CONFIG
from instep.recipes.export.gap import Gap
from instep.recipes.export.loader import Loader
from instep.recipes.export.vllm import vllm_advice
from instep.recipes.lora_config import LoraConfig
from instep.recipes.registry import find_recipe
from instep.rl.rewards.judge_config import is_url
from instep.text import counted
from instep.training.config import free_settings
from instep.training.run import metrics
from instep.training.run.record import RunRecord

_GENERATE = """\
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt"{options})
output = model.generate(**inputs, max_new_tokens=64, eos_token_id={stops})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_SCORE = """\
print(model(**tokenizer.apply_chat_template(turns, return_tensors="pt"{options})).logits.item())"""


def write_model_card(
    folder: Path, record: RunRecord, lines: list[metrics.Line], step: int, loader: Loader, gap: Gap | None
) -> None:
    """Write the card into `folder`. It is uploaded with its model, so it names files without their folders."""
    found, adapter = record.findings_as(ModelFindings), loader.is_adapter
    is_reward_model = found.head == "score"
    base = record.settings["model"] if found.revision else PurePath(record.settings["model"]).name
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward_model else "text-generation",
        "tags": ["instep", record.command, "lora"] if adapter else ["instep", record.command],
    }
    if found.revision:
        header["base_model"] = base
    kind = ("A LoRA adapter for a " if adapter else "A ") + ("reward model" if is_reward_model else "language model")
    method = find_recipe(record.command).algorithm().under(SimpleNamespace(**record.settings)).method
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    sections = [
        f"---\n{_as_yaml(header)}\n---",
        f"# {kind}, trained by {method}",
        f"These are the weights after step {step:,} of a run of {counted(record.steps, 'step')}, made with "
        f"{versions}. The terms of the base model and of the training data apply to them.",
        _usage(record, loader),
        vllm_advice(folder) if (folder / ADAPTER_CONFIG).exists() and not is_reward_model else "",
        f"## Training\n\n```yaml\n{_as_yaml(_settings(record, base))}\n```",
        _results(lines, step),
        _gap(gap),
    ]
    (folder / "README.md").write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")


def _usage(record: RunRecord, loader: Loader) -> str:
    """Code that loads the export and prompts it as the run did. The user's text is in it only as Python literals."""
    found, prompting = record.findings_as(ModelFindings), record.settings_as(Prompting)
    turns = [{"role": "system", "content": prompting.system_prompt}] if prompting.system_prompt else []
    turns.append({"role": "user", "content": "Hello!"})
    if found.head == "score":
        turns.append({"role": "assistant", "content": "Hi."})
    options = f", **{prompting.template_args!r}" if prompting.template_args else ""
    call = (_SCORE if found.head == "score" else _GENERATE).format(options=options, stops=list(found.stop_ids))
    usage = f"## Use\n\n```python\n{loader.code()}\n\nturns = {turns!r}\n{call}\n```"
    return "\n\n".join([usage, *_quantization_notes(record.settings_as(LoraConfig), loader)])


def _quantization_notes(lora: LoraConfig, loader: Loader) -> list[str]:
    """What the export's weights have to do with a base that was stored or trained quantized."""
    notes = []
    if loader.stored and not loader.is_adapter:
        notes.append(f"The base is stored in {loader.stored.format}. This model's weights are dequantized.")
    elif lora.quantize and loader.as_trained and not loader.is_adapter:
        notes.append("The adapter was trained on 4-bit weights, and is merged into their dequantized values.")
    if loader.as_trained or not loader.is_adapter:
        return notes
    if loader.stored or loader.has_4_bit_experts:
        return [
            "It was trained on 4-bit weights that transformers can't make from this base. For the run's own numbers, "
            "use it with instep, or merge it with `instep export --merge-into quantized`."
        ]
    double = ", bnb_4bit_use_double_quant=True" if lora.double_quant else ""
    code = loader.code(f'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"{double})')
    return ["It was trained on 4-bit weights. For the run's own numbers, load it on those:", f"```python\n{code}\n```"]


def _gap(gap: Gap | None) -> str:
    heading = "## Gap to the trained model\n\n"
    if gap is None:
        return heading + "It was not measured."
    warnings = (f"This export {warning}" for warning in gap.warnings())
    return heading + "\n\n".join([f"Loaded from its files and run in fp32, it differs by {gap.summary()}", *warnings])


def _as_yaml(values: Mapping[str, Any]) -> str:
    """The values as YAML, each on one line, so that no text of the user's can end the block that holds it."""
    return "\n".join(f"{name}: {_inline(value)}" for name, value in values.items())


def _inline(value: Any) -> str:
    """One value as YAML. Text is as it was typed, unless it holds characters that don't show."""
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(each)}" for key, each in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    escaped = (each if each.isprintable() else ascii(each)[1:-1] for each in json.dumps(value, ensure_ascii=False))
    return "".join(escaped)


def _file_name(value: Any) -> Any:
    """A path without its folders, or a judge without its address. A pattern or a name on the Hub stays whole."""
    if isinstance(value, list):
        return [_file_name(each) for each in value]
    if not isinstance(value, str):
        return value
    if value.startswith("judge:"):
        target = value.removeprefix("judge:")
        return "judge:" + ("URL" if is_url(target) else PurePath(target).name)
    is_path = value.startswith(("/", "~", "./", "../")) or ("/" in value and os.path.isdir(value.partition("/")[0]))
    return PurePath(value).name if is_path else value


def _settings(record: RunRecord, base: str) -> dict[str, Any]:
    settings = {"model": base, "revision": record.findings_as(ModelFindings).revision}
    free = free_settings(find_recipe(record.command).config_class())
    for name, value in record.settings.items():
        if name not in {*free, *settings, "from", "chat_template"}:  # the template lies beside the card
            settings[name] = _file_name(value) if name in record.contents else value
    settings["precision"] = record.precision
    if not settings.get("quantize"):
        settings.pop("double_quant", None)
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
