"""`instep compare`: several models' answers to the same prompts."""
