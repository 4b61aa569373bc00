"""Recipes that train on their own samples: PPO and GRPO."""
