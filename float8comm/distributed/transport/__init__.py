"""Moves bytes between the ranks of a group, for the algorithms."""
