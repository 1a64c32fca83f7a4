"""What is recorded while a loader runs, in the main process and in its workers.

This is a low layer, which the loader itself imports. It draws no conclusions: the rest of `unstall._doctor` does that.
"""
