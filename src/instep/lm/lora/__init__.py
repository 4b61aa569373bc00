"""LoRA adapters, on peft."""
