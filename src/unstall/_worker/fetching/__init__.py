"""Calling the dataset and ``collate_fn``, in a worker or in the main process."""
