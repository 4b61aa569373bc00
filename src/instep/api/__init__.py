"""The Python calls: `fit`, and one for each recipe."""
