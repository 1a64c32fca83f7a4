"""Has the dataset changed, and what does it hold? Knows nothing of processes or time."""
