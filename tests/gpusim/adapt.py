"""Steers torch away from what the simulator lacks."""

import atexit
import os
import threading

import torch

from gpusim.values import RealValues


def adapt_torch() -> None:
    """Turn cuDNN off and, if GPUSIM_VALUES is 1, make CUDA ops compute for the rest of this process."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if os.environ.get("GPUSIM_VALUES") != "1":
        return
    # The fused attention kernels have no CPU twins.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    mode = RealValues()
    mode.__enter__()
    atexit.register(mode.__exit__, None, None, None)
    _compute_in_new_threads()


def _compute_in_new_threads() -> None:
    """A dispatch mode covers one thread, plus autograd's threads while they work for it."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_values(thread: threading.Thread) -> None:
        with RealValues():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_with_values
