"""FSDP (ZeRO-3) on torch's FSDP2: the sharded weights, the order of their collectives, and their offloading."""
