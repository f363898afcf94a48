"""Runs a script whose trials are forked, which saves each of them the seconds that torch takes to import.

`sys.executable` becomes a stub that hands its arguments, variables and output to a server, and waits. The
server was forked before the rank used CUDA or started a thread, and forks once more for each trial.
"""

import json
import multiprocessing
import os
import socket
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import toy

STUB = """#!{python} -S
import json, os, socket, sys
request = json.dumps([sys.argv[1:], dict(os.environ), os.getcwd(), os.getppid()])
os.chdir(os.path.dirname(__file__))
server = socket.socket(socket.AF_UNIX)
server.connect(os.path.basename(__file__) + ".socket")
socket.send_fds(server, [b"-"], [1])
server.sendall(request.encode() + b"\\n")
sys.exit(int(server.recv(8)))
"""


def run_as_main(path, *arguments):
    """Like `toy.run_as_main`, and to be called first thing in a rank."""
    stub = Path(f"python-{os.getpid()}")
    stub.write_text(STUB.format(python=sys.executable))
    stub.chmod(0o755)
    with socket.create_server(f"{stub}.socket", family=socket.AF_UNIX) as listener:
        multiprocessing.get_context("fork").Process(target=_serve, args=[listener], daemon=True).start()
    sys.executable = str(stub.absolute())
    toy.run_as_main(path, *arguments)


def run_forked(launcher, *arguments, ranks=1, main=run_as_main, values=False, **options):
    """Run a script on forked ranks, and return its exit code and all that it printed."""
    outcomes = launcher.outcomes(main, ranks, *arguments, values=values, timeout_s=240, **options)
    return SimpleNamespace(
        returncode=max(abs(each.exit_code) for each in outcomes),
        stdout="".join(each.output + (each.traceback or "") for each in outcomes),
    )


def _serve(listener):
    while True:
        with listener.accept()[0] as stub:
            if (pid := os.fork()) == 0:
                os._exit(_run_trial(stub))
            stub.sendall(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())


def _run_trial(stub):
    _, (output,), *_ = socket.recv_fds(stub, 1, 1)
    arguments, variables, folder, parent_pid = json.loads(stub.makefile().readline())
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    real_getppid, own_pid = os.getppid, os.getpid()
    os.getppid = lambda: parent_pid if os.getpid() == own_pid else real_getppid()
    multiprocessing.current_process().daemon = False  # A trial may start loader workers.
    # The run ends a trial by killing the stub.
    threading.Thread(target=lambda: stub.recv(1) or os._exit(1), daemon=True).start()
    try:
        toy.run_as_main(*arguments)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            return 1
    return 0
