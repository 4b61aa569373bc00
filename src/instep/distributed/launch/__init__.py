"""Starting ranks and their rendezvous: instep's supervisor, torchrun and Slurm."""
