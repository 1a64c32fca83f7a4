"""The loader's arguments: their checks, and their values for one epoch."""
