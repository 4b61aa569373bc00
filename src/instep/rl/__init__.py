"""The parts of reinforcement learning that recipes share: episodes, losses and rewards."""
