"""Step 6 of a batch: messages, shared memory, the encoding of batches, and their way to a device.

The main process takes a slot of shared memory from its arena (`arena`), and names the slot's block (`memory`) in a task
(`messages`, `wire`). A worker writes the batch's tensors to that block, and replies with a small pickle and the offsets
of their bytes (`encoding`, `pickling`). The main process rebuilds the batch, and may copy it to a GPU (`device`).
"""
