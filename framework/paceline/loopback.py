"""`python -m paceline.loopback [TORCHRUN OPTION...] SCRIPT ...`: torchrun for one node, on loopback only.

torchrun's store has no authentication, and listens on every interface, even under --standalone.
"""

import os
import socket
import sys
from collections.abc import Sequence

from paceline.processes import end_with_parent

# Names a process whose end counts as a SIGTERM.
PARENT_VARIABLE = "PACELINE_PARENT_PID"
_ADDRESS = "127.0.0.1"


def main(arguments: Sequence[str]) -> None:
    """Run torchrun with these arguments, on a store that listens only on loopback."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        end_with_parent(int(parent), gracefully=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")

    import torch
    from torch.distributed import TCPStore
    from torch.distributed import run as torchrun

    listener = socket.create_server((_ADDRESS, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    fixed = {"nnodes": "1", "rdzv_backend": "static", "rdzv_endpoint": f"{_ADDRESS}:{port}"}
    options = [
        *(f"--{name}={value}" for name, value in fixed.items()),
        f"--nproc-per-node={torch.cuda.device_count() or 2}",
        "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
        *arguments,
    ]
    asked = vars(torchrun.parse_args(options))
    for name, value in {**fixed, "standalone": False, "node_rank": 0}.items():
        if asked[name] != value:
            sys.exit(
                f"--{name.replace('_', '-')} cannot be set for a job that stays on loopback. "
                "Leave it out, or use launch/nodes.sh for several nodes."
            )
    # The static rendezvous asks for a multi-tenant store on this port, and so gets this one's server.
    store = TCPStore(
        _ADDRESS,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    torchrun.main(options)
    del store


if __name__ == "__main__":
    main(sys.argv[1:])
