"""Recycled shared memory, and the encoding of nested batches in it. Knows nothing of datasets."""
