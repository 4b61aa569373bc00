"""Mixtures of experts: their grouped matmuls, and the load on their routers."""
