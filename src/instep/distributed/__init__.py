"""The world, launching and collectives. Importing this package loads no torch, for the supervisor."""
