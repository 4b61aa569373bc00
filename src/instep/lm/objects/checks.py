"""The refusal of a model in memory that its files could not stand for, so that a run would train another one."""

from collections.abc import Iterator
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from instep.errors import InputError
from instep.lm.objects.patches import gradient_hooks, patches
from instep.text import counted


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel | PeftModel):
        raise InputError(
            f"A {type(model).__name__} is neither a transformers model nor a peft one. Pass the model from before "
            "torch.compile or another wrapper, or train a module of your own with instep.fit."
        )
    _refuse(patches(model))
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("Some of the model's weights are offloaded or not loaded. Pass its name or its folder.")
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if not isinstance(model, PeftModel):
        if layers:
            raise InputError(
                "The model has adapter layers, but is no PeftModel. Pass what get_peft_model or "
                "PeftModel.from_pretrained returned, or the adapter's folder."
            )
    elif len(model.active_adapters) > 1 or any(layer.merged or layer.disable_adapters for layer in layers):
        raise InputError("The peft model needs one active adapter, which is neither merged nor disabled.")
    elif model.active_peft_config.is_prompt_learning:
        raise InputError("Prompt learning needs peft's own forward. Train this model with instep.fit.")


def check_trained_parameters(model: Any) -> None:
    """Refuse a choice of `requires_grad` that a run would not keep to. A model that is frozen whole states none."""
    _refuse(gradient_hooks(model))
    if isinstance(model, PeftModel):
        own, biases = f".{model.active_adapter}", getattr(model.active_peft_config, "bias", "none") != "none"
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad and own not in name]
        if names := [name for name in names if not (biases and name.endswith("bias"))]:
            raise InputError(
                f"{names[0]} has requires_grad, but only the adapter would train. List its layer in the adapter's "
                "modules_to_save."
            )
        lora = {name: each for name, each in model.get_decoder().named_parameters() if "lora_" in name and own in name}
        if 0 < len(names := [name for name, each in lora.items() if not each.requires_grad]) < len(lora):
            raise InputError(
                f"{names[0]} is frozen, but the whole adapter would train. Set its requires_grad, or train the model "
                "with instep.fit."
            )
    elif not getattr(model, "is_quantized", False) and any(each.requires_grad for each in model.parameters()):
        text = {*model.get_decoder().parameters(), *(model.get_output_embeddings() or model.get_decoder()).parameters()}
        if names := [name for name, each in model.named_parameters() if each in text and not each.requires_grad]:
            raise InputError(
                f"The model has {counted(len(names), 'frozen parameter')}, such as {names[0]}, but all would train. "
                "Pass lora_rank, after model.requires_grad_(True), or train it with instep.fit."
            )


def _refuse(changes: Iterator[str]) -> None:
    if change := next(changes, None):
        raise InputError(
            f"{change}. instep builds its own model from files, which can't hold that. Undo it, or pass the model's "
            "name or folder to do without. instep.fit trains such a model as it is."
        )
