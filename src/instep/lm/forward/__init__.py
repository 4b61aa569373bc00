"""The forward pass of packed rows: attention, the chunked LM head and fused layers."""
