"""Compresses PyTorch's own collectives, for ``compress_collectives`` and ``activation_format``."""
