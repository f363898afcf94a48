"""`paceline init` copies a starter script and its config from templates/, and says how to run them."""

import os
import shlex
from importlib import resources
from pathlib import Path

from paceline.errors import PacelineError
from paceline.settings import user_path

FILES = ("train.py", "train.yaml")

_NEXT = """Wrote train.py and train.yaml in {folder}. To train:

  cd {quoted}
  python train.py                                                 # on one device
  python -m paceline.loopback train.py sync=diloco sync.every=20  # on every GPU, or on 2 CPU ranks
"""


def write_starter(folder: Path) -> str:
    """Write the starter's files, and return what to do next. If either exists, neither is written."""
    folder = user_path(folder)
    if folder.exists() and not folder.is_dir():
        raise PacelineError(f"{folder} is a file. Give a folder, which need not exist yet.")
    for name in FILES:
        if os.path.lexists(folder / name):
            raise PacelineError(
                f"{folder / name} exists, so nothing was written. Move it, or give another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (folder / name).write_bytes(
            resources.files("paceline.cli.init").joinpath("templates", name).read_bytes()
        )
    return _NEXT.format(folder=folder, quoted=shlex.quote(str(folder)))
