"""Random generators: their states, and the seeds that they are given."""
