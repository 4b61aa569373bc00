"""Data parallelism: replicated weights (DDP), ZeRO-1 and FSDP (ZeRO-3)."""
