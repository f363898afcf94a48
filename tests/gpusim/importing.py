"""Runs code when a module is imported, so that a process which never imports it pays nothing."""

import importlib.util
import sys
from collections.abc import Callable


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` once the module has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name, path=None, target=None):
        if name != self._name:
            return None
        # A program may look the module up without importing it, so the hook leaves only for the search.
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec
