"""Steers torch away from what the simulator lacks."""

import atexit
import os
import threading

import torch

from gpusim.importing import after_import
from gpusim.triton_launches import simulate_triton
from gpusim.values import RealValues, on_host


def adapt_torch() -> None:
    """Turn cuDNN off, take over Triton's launches and, if GPUSIM_VALUES is 1, make CUDA ops compute."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    _print_from_the_host()
    has_values = os.environ.get("GPUSIM_VALUES") == "1"
    after_import("triton", lambda: simulate_triton(has_values))
    if not has_values:
        return
    # The fused attention kernels have no CPU twins.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    mode = RealValues()
    mode.__enter__()
    atexit.register(mode.__exit__, None, None, None)
    _compute_in_new_threads()


def _print_from_the_host() -> None:
    """Printing turns dispatch modes off, and then sizes a buffer by a count that no kernel computed."""
    render = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda tensor, indent: render(on_host(tensor), indent)


def _compute_in_new_threads() -> None:
    """A dispatch mode covers one thread, plus autograd's threads while they work for it."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_values(thread: threading.Thread) -> None:
        with RealValues():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_with_values
