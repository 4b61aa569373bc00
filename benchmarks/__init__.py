"""Speed and memory, as ratios to a peer in one run. Start each with `python -m benchmarks.NAME`."""
