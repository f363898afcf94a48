"""A simulated GPU for an unmodified CUDA build of torch. docs/testing.md describes it and its limits.

Importing this package does not import torch.
"""

from gpusim.build import Unavailable, environment
from gpusim.controls import Counters, counters, stall

__all__ = ["Counters", "Unavailable", "counters", "environment", "stall"]
