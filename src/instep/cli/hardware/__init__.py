"""The commands for machines and clusters."""
