"""From a file's records to conversations, pairs and prompts: columns, dataset formats and messages."""
