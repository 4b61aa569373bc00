"""Rewards: built-in verifiers, users' functions and reward models."""
