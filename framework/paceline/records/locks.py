"""Advisory file locks, where the system has them."""

import sys
import time
from typing import IO, Any


def try_lock(file: IO[Any], wait_s: float = 0.0, shared: bool = False) -> bool:
    """Lock the file until it is closed. False only if someone else is known to hold it."""
    if sys.platform == "win32":
        return True
    import fcntl

    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
            continue
        except OSError:
            pass  # Some cluster file systems have no locks.
        return True
