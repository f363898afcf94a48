"""The errors that Paceline raises. Each message gives the cause and the fix."""


class PacelineError(RuntimeError):
    """A fault that the user can mend. The entry point shows its message without a traceback."""


class ConfigError(PacelineError, ValueError):
    """A setting is unknown, malformed, or cannot be met on this machine."""


class PeerError(PacelineError):
    """Another rank failed, died or stopped answering."""


class NewerFormat(PacelineError):
    """A later release wrote the file."""


class Preempted(SystemExit):
    """A signal has ended the run. The exit code is EX_TEMPFAIL, which asks to be run again."""

    def __init__(self, signal_name: str) -> None:
        super().__init__(75)
        self.signal_name = signal_name

    def __str__(self) -> str:
        return self.signal_name
