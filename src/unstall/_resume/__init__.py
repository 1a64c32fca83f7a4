"""What ``state_dict`` holds, and what may be resumed from it."""
