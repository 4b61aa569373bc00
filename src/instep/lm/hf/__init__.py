"""Loading and saving transformers models, with NF4 weights for QLoRA and a score head for reward models."""
