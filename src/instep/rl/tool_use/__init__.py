"""Episodes of several turns: the model calls tools or talks to an environment, which run in worker processes."""
