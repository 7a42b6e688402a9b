"""``python -m float8comm``: whether compression works here, and whether it pays."""
