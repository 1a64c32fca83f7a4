"""Step 2 of a batch: which samples, in which order, with which seeds. It knows nothing of processes or time."""
