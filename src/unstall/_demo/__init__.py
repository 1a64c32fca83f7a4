"""``unstall demo``: the same small training run on both loaders."""
