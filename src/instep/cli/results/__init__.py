"""The commands for what a run has made: its curves and its exports."""
