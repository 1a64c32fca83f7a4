"""Step 1 of a batch: what ``iter(loader)`` returns. Epochs, fixed steps, bad samples and the saved state.

A *pass* is one run through the sampler. An *epoch* is what one ``iter(loader)`` yields: a pass, unless
``steps_per_epoch`` cuts epochs out of one pass after another.

A loader keeps one `IteratorFactory`, which holds a `LoaderState` and a `Checkpointer`. For each epoch the factory
opens a `BatchSource`, and gives it to the `LoaderIterator` that the user gets.
"""
