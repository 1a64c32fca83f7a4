"""The state of generators and streams, in a form that can be saved."""
