"""Takes batches from the host to the device that the user asked for. It knows nothing of workers.

`transfer` is the way in. The *consumer* is the thread that calls ``next()``, which is usually the training loop.
"""
