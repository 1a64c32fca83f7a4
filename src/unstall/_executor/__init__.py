"""Step 3 of a batch: the ways to turn the order of a pass into batches. All have the interface in ``base``."""
