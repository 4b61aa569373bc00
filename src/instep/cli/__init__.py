"""Flags and output."""
