"""Calling the dataset and ``collate_fn``, in a worker or in the trainer. Knows nothing of processes."""
