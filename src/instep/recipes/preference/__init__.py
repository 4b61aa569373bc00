"""Recipes on preferences: the reward model and DPO on pairs of replies, and KTO on single ones."""
