"""Images in conversations: how rows give them, how they are decoded, and how a model's processor lays them out."""
