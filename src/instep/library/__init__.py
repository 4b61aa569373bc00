"""The calls that scripts and notebooks make: `fit`, and one for each recipe."""
