"""What the trainer and its workers tell and show each other."""
