"""Step 5 of a batch: a worker takes tasks and gives replies. It knows nothing of how they travel.

`loop` receives each task and hands it to `runner`, which calls the module of `tasks` for that kind of task.
`worker_context` sets the worker up, and holds what lasts from one task to the next.
"""
