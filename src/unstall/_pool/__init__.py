"""Step 4 of a batch: starting, supervising and stopping workers. It knows nothing of samplers."""
