"""A model's vision tower, and what images change in its forward pass: embeddings, positions and attention."""
