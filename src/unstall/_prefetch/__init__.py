"""Background loading for any iterable. Knows nothing of samplers or workers."""
