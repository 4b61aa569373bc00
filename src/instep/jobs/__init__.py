"""Running a command or a Python call on its ranks, and how such a process ends."""
