"""The compressed collectives, on flat tensors.

``segments`` describe one rank's part. A tensor of ``parts`` has one contiguous row for each rank.
"""

# ruff: noqa: F401
from float8comm.distributed.algorithms.all_to_all import Runs, all_to_all
from float8comm.distributed.algorithms.gather import all_gather, broadcast, gather_bytes
from float8comm.distributed.algorithms.reduce import all_reduce, reduce_scatter
