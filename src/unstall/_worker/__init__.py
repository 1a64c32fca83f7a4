"""Step 5 of a batch: a worker takes tasks and gives replies. It knows nothing of how they travel."""
