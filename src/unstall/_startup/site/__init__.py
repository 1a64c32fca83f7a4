"""This folder goes on ``PYTHONPATH`` for the sake of ``sitecustomize``, so it must hold no other module."""
