"""transformers and peft models that a caller holds in memory. A run reads folders, so each is given one."""
