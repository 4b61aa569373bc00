"""The recipes that instep has."""

MODULES = {
    "sft": "instep.recipes.sft",
    "reward": "instep.recipes.preference.reward_model",
    "dpo": "instep.recipes.preference.dpo",
    "ppo": "instep.recipes.online.ppo",
    "grpo": "instep.recipes.online.grpo",
}
