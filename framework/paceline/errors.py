"""The errors that Paceline raises. Each message gives the cause and the fix."""


class PacelineError(RuntimeError):
    """A fault that the user can mend. The entry point shows its message without a traceback."""


class ConfigError(PacelineError, ValueError):
    """A setting is unknown, malformed, or cannot be met on this machine."""


class PeerError(PacelineError):
    """Another rank failed, died or stopped answering."""
