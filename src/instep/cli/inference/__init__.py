"""The commands that run a model without training it."""
