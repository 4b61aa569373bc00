"""From files to token ids with a loss mask: readers, schema, chat, tokenized. Needs no torch."""
