"""OpenAI's API over the batching decoder."""
