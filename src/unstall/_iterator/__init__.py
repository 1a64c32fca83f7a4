"""Step 1 of a batch: what ``iter(loader)`` returns. Epochs, fixed steps, bad samples and the saved state."""
