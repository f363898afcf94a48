"""Triton on the simulator: a launch counts as one kernel, and Triton's interpreter computes its values.

TRITON_INTERPRET=1 would not do, since it acts on a function as it is defined, and torch may have imported
Triton's own functions long before.
"""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from gpusim.controls import library
from gpusim.values import on_host

# Triton allows a tensor 2**20 elements, and larger tiles than these are no faster.
LARGEST_TILE = 2**18
# The interpreter keeps its state in globals.
_one_at_a_time = threading.Lock()


def simulate_triton(has_values: bool) -> None:
    """Take over every launch of a Triton kernel in this process."""
    from triton.runtime.jit import JITFunction

    def launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if os.environ.get("GPUSIM_TRITON") == "0":
            raise RuntimeError("GPUSIM_TRITON=0 makes Triton's launches fail")
        if warmup:
            return
        if error := library().cuLaunchKernel():
            raise RuntimeError(f"Triton could not launch {kernel.__name__}: CUDA error {error}")
        if has_values:
            host_kwargs = {name: on_host(value) for name, value in kwargs.items()}
            _enlarge_tile(kernel, grid, args, host_kwargs)
            interpret(kernel, *map(on_host, args), grid=grid, **host_kwargs)

    JITFunction.run = launch


def interpret(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
    """Run a kernel on CPU tensors. It takes the arguments of `JITFunction.run`."""
    with _one_at_a_time, _like_a_gpu(), _interpreting_calls(kernel):
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)


def _enlarge_tile(kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise a `TILE` argument that the grid follows, since each program costs milliseconds."""
    if "TILE" in kwargs and callable(grid):
        named = dict(zip(kernel.arg_names, args, strict=False))
        while kwargs["TILE"] < LARGEST_TILE and grid(named | kwargs)[0] > 1:
            kwargs["TILE"] *= 2


@functools.cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _interpreting_calls(kernel: Any) -> contextlib.AbstractContextManager[Any]:
    """Let the kernel call functions that were defined for the compiler."""
    from triton.runtime.jit import JITFunction

    prepared = {kernel.fn.__module__}

    def call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        interpreted = _interpreted(function.fn)
        if function.fn.__module__ in prepared:
            return interpreted.rewrite()(*args, **kwargs)
        # This way patches the module's view of `triton.language` first, which takes milliseconds.
        prepared.add(function.fn.__module__)
        return interpreted(*args, **kwargs)

    return mock.patch.object(JITFunction, "__call__", call)


@contextlib.contextmanager
def _like_a_gpu() -> Iterator[None]:
    """Make the interpreter round an FMA once, and overflow in silence."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def fma(x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        exact = x.data.astype(np.float64) * y.data + z.data
        return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    with mock.patch.multiple(interpreter_builder, create_fma=fma, options=options), np.errstate(all="ignore"):
        yield
