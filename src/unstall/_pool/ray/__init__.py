"""The pool whose workers are actors on a Ray cluster. Only ``backend="ray"`` imports it.

 main process                                               each actor
 RayPool -> ActorManager (a thread) -- a call per task -->  UnstallWorker -> ActorWorker -> the worker's loop (a thread)
                                                                                                     |
 slot <- MappedBlocks (one copy) <-- the object store <---  RemoteResult <- ScratchMemory <----------+

`remote_dataset` takes the dataset to each node, with the help of `remote_pickler` and `program_settings`, and
`node_checks` checks what stays behind. `cluster` knows what the cluster has, and `errors` explains failures.
"""
