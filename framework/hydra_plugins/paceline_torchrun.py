"""Defines `hydra/launcher=torchrun`. Hydra takes launchers only from this package.

Every Hydra application imports it at start, so it leaves `paceline.hydra.sweep` unimported until a sweep.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

if TYPE_CHECKING:
    from paceline.hydra.sweep import Sweep


class TorchrunLauncher(Launcher):
    """Hands Hydra's jobs to the `Sweep` that `@paceline.main` has attached to the task function."""

    def __init__(self, nproc_per_node: int | str | None, max_restarts: int) -> None:
        self._options = nproc_per_node, max_restarts

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._sweep: Sweep = task_function.sweep
        self._sweep.begin(hydra_context.config_loader, config, *self._options)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        results = self._sweep.run(job_overrides, initial_job_idx)
        # Hydra would stop at a failed job. The sweep names its failures when it ends.
        returns = [JobReturn(overrides=list(each), status=JobStatus.COMPLETED) for each in job_overrides]
        for returned, result in zip(returns, results, strict=True):
            returned.return_value = result
        return returns
