"""The training loop: data order, schedule, evaluation, checkpoints, metrics and signals."""
