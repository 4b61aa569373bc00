"""The optimizers of the recipes, and the state of any optimizer."""
