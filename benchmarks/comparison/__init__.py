"""The parts of compare.py.

`scenarios` says what is run: `data` or `recipes`, given to `contenders`, `dali` and `turbo`, and timed by one of
`protocols`. `rounds` runs each contender in `isolation`. `results` keeps the figures, from which `tables` and `chart`
are made.
"""
