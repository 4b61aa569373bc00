"""The recurrent layers of hybrid models on packed rows: short convolutions, the gated delta rule and Mamba-2."""
