"""What is noted while a loader runs, in the main process and in its workers. The doctor reads it."""
