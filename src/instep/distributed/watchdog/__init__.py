"""Faults on a device's backend, whose collectives wait for a lost rank for ever."""
