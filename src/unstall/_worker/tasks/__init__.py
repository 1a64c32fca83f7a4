"""The work of a task. There is a module for each kind of task, named after its message."""
