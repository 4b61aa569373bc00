"""Language models: loading, the forward pass, LoRA, memory planning, sampling and saving."""
