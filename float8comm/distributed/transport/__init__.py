"""Moves bytes between the ranks of a group."""
