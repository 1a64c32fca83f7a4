"""What runs inside a worker: tasks in, replies out. Knows nothing of how they travel."""
