"""`paceline init` copies a starter script, its config and the launch scripts from templates/."""

import os
import shlex
from importlib import resources
from pathlib import Path

from paceline.errors import PacelineError
from paceline.settings import user_path

FILES = ("train.py", "train.yaml", "launch/one_node.sh", "launch/nodes.sh", "launch/slurm.sh")

_NEXT = """Wrote train.py, train.yaml and launch/ in {folder}. To train:

  cd {quoted}
  python train.py                                        # on one device
  launch/one_node.sh train.py sync=diloco sync.every=20  # on every GPU, or on 2 CPU ranks
"""


def write_starter(folder: Path) -> str:
    """Write the starter's files, and return what to do next. Nothing is overwritten."""
    folder, templates = user_path(folder), resources.files("paceline.cli.init") / "templates"
    for path in (folder, folder / "launch"):
        if path.exists() and not path.is_dir():
            raise PacelineError(
                f"{path} is a file, where a folder is needed. Move it, or give another folder."
            )
    # A project may have launch scripts of its own, or copies of these, which stay.
    names = [name for name in FILES if not (name.endswith(".sh") and os.path.lexists(folder / name))]
    for name in names:
        if os.path.lexists(folder / name):
            raise PacelineError(
                f"{folder / name} exists, so nothing was written. Move it, or give another folder."
            )
    (folder / "launch").mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes(templates.joinpath(name).read_bytes())
        if name.endswith(".sh"):
            (folder / name).chmod(0o755)
    return _NEXT.format(folder=folder, quoted=shlex.quote(str(folder)))
