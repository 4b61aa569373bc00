"""The adapter of a peft model that `fit` has trained, in peft's own format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor

from instep.model_source import ADAPTER_WEIGHTS


def save_adapter(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write the adapters among a checkpoint's `weights`. As in peft, one not named "default" gets a subfolder."""
    prefix, model = _adapted(model)
    weights = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
    by_identity: dict[int, str] = {}
    names = {
        name: by_identity.setdefault(id(each), name) for name, each in model.named_parameters(remove_duplicate=False)
    }
    weights = {**{alias: weights[name] for alias, name in names.items()}, **weights}  # tied ones are stored once
    if isinstance(model, PeftModel):
        model.save_pretrained(folder, state_dict=weights)
        return
    for name, config in model.peft_config.items():  # put in by transformers' add_adapter, or by inject_adapter_in_model
        own = folder if name == "default" else folder / name
        config.save_pretrained(own)
        tensors = get_peft_model_state_dict(model, weights, name)
        prefixed = {f"base_model.model.{key}": tensor.clone() for key, tensor in tensors.items()}
        save_file(prefixed, own / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _adapted(model: Any) -> tuple[str, Any]:
    """The module that peft names the weights from, and its prefix. torch.compile's wrapper only passes for it."""
    modules = [(name and f"{name}.", module) for name, module in model.named_modules()]
    outermost = [entry for entry in modules if isinstance(entry[1], PeftModel)]
    innermost = [entry for entry in reversed(modules) if "peft_config" in vars(entry[1])]
    return [*outermost, *innermost, ("", model)][0]
