"""The check that an OpenAI-compatible server answers as the trained model does."""
