"""Where work runs: starting, supervising and stopping workers. Knows nothing of samplers."""
