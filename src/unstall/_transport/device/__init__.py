"""Takes batches from the host to the device that the user asked for. It knows nothing of workers."""
