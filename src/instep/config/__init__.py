"""Flags, YAML and keywords, parsed into frozen dataclasses and checked. Needs no torch."""
