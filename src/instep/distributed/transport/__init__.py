"""How tensors move between ranks: shared memory, gloo, or the device's own backend."""
