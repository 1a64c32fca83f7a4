"""Writing samples and batches straight into shared memory."""
