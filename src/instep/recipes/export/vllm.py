"""Whether vLLM can serve an exported adapter. It reads peft's files with its own code, which knows only plain LoRA."""

import json
from pathlib import Path

from safetensors import safe_open

from instep.model_source import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What its --max-lora-rank takes."""
_PLAIN = (".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B")


def vllm_obstacle(folder: Path) -> str | None:
    """A sentence on why vLLM can't serve the adapter in this folder, if it can't."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        names = file.keys()
    refused = {
        "is not LoRA": config.get("peft_type") != "LORA",
        "is DoRA": config.get("use_dora"),
        "has trained rows of the embedding": config.get("trainable_token_indices"),
        "holds whole weights": config.get("modules_to_save") or not all(name.endswith(_PLAIN) for name in names),
        "trains biases": config.get("bias", "none") != "none",
        f"has a rank above {_MAX_RANKS[-1]}": config.get("r", 0) > _MAX_RANKS[-1],
    }
    ignored = {
        "scales some layers otherwise than the rest": config.get("rank_pattern") or config.get("alpha_pattern"),
        "changes its base as peft loads it": str(config.get("init_lora_weights")).startswith(
            ("pissa", "olora", "loftq")
        ),
    }
    for verdict, reasons in (("would refuse", refused), ("would give another model for", ignored)):
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            return f"vLLM {verdict} this adapter, since it {reason}."
    return None


def vllm_advice(folder: Path) -> str:
    """A sentence on serving the adapter in this folder: the flags that it needs, or why it must be merged."""
    if obstacle := vllm_obstacle(folder):
        return f"{obstacle} Serve the merged model."
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    rank = next(rank for rank in _MAX_RANKS if rank >= config["r"])
    flags = f"--enable-lora --max-lora-rank {rank} --lora-modules tuned=PATH --tokenizer PATH"
    flags += " --generation-config PATH"  # for the stop tokens
    experts = (
        " It adapts stacked experts, which vLLM takes only for some families."
        if config.get("target_parameters")
        else ""
    )
    return f"To serve it with vLLM, add `{flags}` to the base's command.{experts}"
