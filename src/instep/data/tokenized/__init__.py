"""Tokenized rows: building them, their store on disk, and random access."""
