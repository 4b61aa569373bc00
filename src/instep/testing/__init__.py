"""The simulated device and fault injection."""
