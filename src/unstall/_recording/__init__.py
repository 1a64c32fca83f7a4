"""What is noted while a loader runs, in the trainer and in its workers. The doctor reads it."""
