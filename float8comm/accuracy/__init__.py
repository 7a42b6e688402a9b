"""What a config would cost a model, found in one process."""
