"""`paceline doctor`: whether this machine can train. Torch and NVML load only in child processes."""

from paceline.cli.doctor.command import run_doctor

__all__ = ["run_doctor"]
