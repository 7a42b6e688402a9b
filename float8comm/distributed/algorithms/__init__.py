"""The compressed collectives, on flat tensors."""
