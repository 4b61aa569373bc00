"""Everything that differs between accelerators. No other package names a vendor."""
