"""Seeding the random generators for each call of the user's code."""
