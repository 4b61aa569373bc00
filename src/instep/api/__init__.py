"""The Python calls: `fit`, one for each recipe, and `generate`, `evaluate` and `export`."""
