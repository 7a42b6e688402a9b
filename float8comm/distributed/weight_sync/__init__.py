"""Sends a trainer's weights to inference engines as exact differences, through a directory."""
