"""Sharing work between the processes that torchrun starts."""
