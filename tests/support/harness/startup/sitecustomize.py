"""Spares each interpreter that a test starts most of the garbage collector's work on torch's modules.

Collections during the imports and at exit are over a quarter of the time of a small script. Only what exists
when torch has been imported is frozen, so the script's own objects are collected and finalised as usual.

With FORK_WORKERS set, a torchrun also imports once for all its workers and their restarts, and forks them.
"""

import gc
import os
import sys


def _freeze_torch(phase: str, _: dict) -> None:
    if phase == "start" and (torch := sys.modules.get("torch")) is not None:
        if getattr(torch.__spec__, "_initializing", False):
            gc.freeze()
        else:
            gc.callbacks.remove(_freeze_torch)
            # Paceline, Hydra and torch._dynamo are still to come, and leave next to no garbage.
            gc.set_threshold(20_000)


gc.callbacks.append(_freeze_torch)

_TORCHRUNS = (["-m", "paceline.loopback"], ["-m", "torch.distributed.run"])
if "FORK_WORKERS" in os.environ and sys.orig_argv[1:3] in _TORCHRUNS:
    sys.path.append(os.path.normpath(f"{__file__}/../../.."))
    import forked_python

    forked_python.enable()

if "GPUSIM_VALUES" in os.environ:
    # This file hides the simulator's own.
    import gpusim.startup.sitecustomize  # noqa: F401
