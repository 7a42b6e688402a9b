"""Takes a sharded model's weights out of training, under the names that a checkpoint gives them."""
