"""One line for each trainer. Each module imports its framework, so import the one you need."""
