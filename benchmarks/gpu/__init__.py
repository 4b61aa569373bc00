"""`make gpu`: the tests and benchmarks that need a GPU, in parts that each fit a short loan of one, with no network."""
