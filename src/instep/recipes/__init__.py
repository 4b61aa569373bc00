"""One file per algorithm: its config, its data and its loss."""
