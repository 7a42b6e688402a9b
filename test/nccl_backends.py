"""Prints a value of TORCH_DIST_USE_NCCL2 for each NCCL backend that this PyTorch has."""

from torch.distributed import distributed_c10d as c10d

if __name__ == "__main__":
    if getattr(c10d, "_NCCL_LEGACY_AVAILABLE", True):
        print(0)
    if hasattr(c10d, "_create_nccl2_process_group"):
        print(1)
