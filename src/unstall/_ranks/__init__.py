"""What ranks tell each other. It all goes through the process group's key-value store.

So no collective is called: nothing touches the group or the CUDA stream that carries gradients, whatever the backend.
"""
