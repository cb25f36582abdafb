"""`hydra/launcher=hpcdispatch`. Hydra takes a launcher only from this namespace package."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from hpcdispatch.adapters.hydra.keys import register

if TYPE_CHECKING:
    from hpcdispatch.adapters.hydra.sweep import HydraSweep


class HpcDispatchLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        self._options = options
        self._sweep: HydraSweep | None = None

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._application = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hpcdispatch.adapters.hydra.sweep import HydraSweep

        self._sweep = self._sweep or HydraSweep(self._options, *self._application)
        return self._sweep.launch(job_overrides, initial_job_idx)


register(HpcDispatchLauncher)
