"""Which samples, in which order, with which seeds. Knows nothing of processes or time."""
