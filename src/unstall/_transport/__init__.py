"""Step 6 of a batch: messages, shared memory, the encoding of batches, and their way to a device."""
