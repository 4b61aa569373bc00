"""Files, to conversations, to token ids with trained spans. Needs no torch."""
