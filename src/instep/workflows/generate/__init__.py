"""`instep generate`: one model's replies to a file of prompts."""
