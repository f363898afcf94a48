"""Compiles the simulator, and gives the environment that puts a process on it."""

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SOURCES = PACKAGE / "csrc"
CACHE = PACKAGE.parent / ".gpusim_cache"
LIBRARY = "libgpusim.so"
# Torch and pynvml open these by name, which preloading alone does not redirect.
ALIASES = ("libcuda.so.1", "libnvidia-ml.so.1")
FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O3", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic")


class Unavailable(Exception):
    """This machine lacks something that the simulator needs."""


def environment(state: Path, *, values: bool = True) -> dict[str, str]:
    """The variables to add to a new process's environment to put it, and its children, on the simulator.

    Processes given the same `state` folder share the same GPUs. With `values=False`, kernels compute
    nothing. Raises `Unavailable` where the simulator cannot be built.
    """
    folder = _built_folder()
    return {
        "GPUSIM_DIR": str(state),
        "GPUSIM_VALUES": str(int(values)),
        # By name, because LD_PRELOAD cannot hold a path with a space in it.
        "LD_PRELOAD": _prepended("LD_PRELOAD", LIBRARY),
        "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": _prepended("PYTHONPATH", PACKAGE / "startup", PACKAGE.parent),
        "GLOO_SOCKET_IFNAME": "lo",
        "USE_PYTORCH_KERNEL_CACHE": "0",
        # Torch would hand a few ops to compilers that need a real driver.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }


def _prepended(variable: str, *entries: str | Path) -> str:
    return os.pathsep.join(str(entry) for entry in (*entries, os.environ.get(variable)) if entry)


@functools.cache
def _built_folder() -> Path:
    if sys.platform != "linux":
        raise Unavailable(f"the simulated GPU needs Linux, not {sys.platform}")
    headers = _cuda_headers()
    compiler = _compiler()
    digest = hashlib.sha256(repr(FLAGS).encode())
    for path in (*sorted(SOURCES.rglob("*.[ch]")), headers / "driver_types.h"):
        digest.update(path.read_bytes())
    folder = CACHE / digest.hexdigest()[:16]
    if not (folder / LIBRARY).exists():
        _compile(compiler, headers, folder)
    return folder


def _compile(compiler: str, headers: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Two test runs may build at once, so each file appears whole, and the library appears last.
    with tempfile.TemporaryDirectory(dir=folder) as name:
        staging = Path(name)
        sources = sorted(SOURCES.glob("*.c"))
        subprocess.run(
            [compiler, *FLAGS, "-I", SOURCES, "-isystem", headers, *sources, "-ldl", "-o", staging / LIBRARY],
            check=True,
        )
        for alias in ALIASES:
            (staging / alias).symlink_to(LIBRARY)
        for file_name in (*ALIASES, LIBRARY):
            (staging / file_name).replace(folder / file_name)


def _compiler() -> str:
    compiler = shutil.which("gcc")
    if compiler is None:
        raise Unavailable("the simulated GPU needs gcc, which is not on PATH")
    version = subprocess.check_output([compiler, "-dumpversion"], text=True).strip()
    if int(version.split(".")[0]) < 12:
        raise Unavailable(f"the simulated GPU needs gcc 12 or later for _Float16, not {version}")
    return compiler


def _cuda_headers() -> Path:
    if _installed_file("torch", "lib/libtorch_cuda.so") is None:
        raise Unavailable("the simulated GPU needs a CUDA build of torch")
    header = _installed_file("nvidia", "cu13/include/cuda_runtime_api.h")
    if header is None:
        raise Unavailable("the simulated GPU needs a build of torch for CUDA 13, with its runtime wheel")
    return header.parent


def _installed_file(package: str, relative_path: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return next((path for folder in folders if (path := Path(folder, relative_path)).exists()), None)
