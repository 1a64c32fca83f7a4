"""Step 2 of a batch: which samples, in which order, with which seeds. It knows nothing of processes or schedules.

`cursor` reads the real sampler when torch would, and `predictor` reads a copy of it further ahead. `adapters` says
which samplers can be copied so, and `history` gives each pass its seed.
"""
