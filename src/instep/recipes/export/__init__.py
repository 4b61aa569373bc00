"""What an export holds, its rehearsal before training, and its measurement against the trained model."""
