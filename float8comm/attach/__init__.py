"""What ``quantize_`` puts on a model, and the one object that owns it."""
