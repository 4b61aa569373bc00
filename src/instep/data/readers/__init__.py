"""The containers that data comes in. Each reader streams records and knows nothing of their shape."""
