"""FSDP2 and DDP."""
