"""Takes batches from the host to where the user wants them. Knows nothing of workers."""
