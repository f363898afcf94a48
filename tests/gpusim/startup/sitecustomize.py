"""Python imports this at start-up. It adapts torch to the simulator if and when the program imports it."""

import importlib
import os

if "GPUSIM_VALUES" in os.environ:
    from gpusim.importing import after_import

    after_import("torch", lambda: importlib.import_module("gpusim.adapt").adapt_torch())
