"""The pool whose workers are actors on a Ray cluster. Only ``backend="ray"`` imports it.

 trainer                                    each actor
 pool -> courier (a thread) -- a call for each task --> shell -> resident -> the worker's loop (a thread)
 slot <- one copy <---------- the object store <------- freight <----------- scratch memory

`remote_dataset` takes the dataset to each node, and `node_checks` checks what stays behind.
`cluster` knows what the cluster has, and `errors` explains failures.
"""
