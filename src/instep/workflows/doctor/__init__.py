"""`instep doctor`: checks of a machine's devices and collectives."""
