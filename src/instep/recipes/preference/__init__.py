"""Recipes on pairs of a chosen and a rejected reply: the reward model and DPO."""
