"""Small helpers that know nothing of loading."""
