"""Python imports this at start-up. It adapts torch to the simulator if and when the program imports it."""

import importlib.util
import os
import sys


class AdaptTorchOnImport:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        # A program may look torch up without importing it, so the hook leaves only for the search.
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            execute(module)
            importlib.import_module("gpusim.adapt").adapt_torch()

        spec.loader.exec_module = execute_and_adapt
        return spec


if "GPUSIM_VALUES" in os.environ:
    sys.meta_path.insert(0, AdaptTorchOnImport())
