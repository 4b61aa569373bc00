"""The commands that train, and those that show beforehand what a job would learn from and need."""
