"""What `instep.fit` runs: the loop around any module, dataset and loss."""
