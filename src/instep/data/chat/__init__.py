"""From conversations to token ids and loss masks: the chat template and the tokenizer."""
