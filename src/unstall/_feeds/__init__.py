"""The ways to turn the order of a lap into batches. All have the interface in ``base``."""
