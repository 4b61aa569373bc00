"""`instep pipeline`: from a base model to a chat model, a run for each stage."""
