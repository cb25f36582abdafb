"""Run thousands of calls on SLURM or PBS without losing a finished result."""

from importlib import import_module
from typing import TYPE_CHECKING

from hpcdispatch.errors import (
    CodeChangedError,
    CommandError,
    DependencyError,
    DispatchError,
    MaxRestartsReachedError,
    SubmitError,
    TaskCrashedError,
    TaskTimeoutError,
    TooManyFailuresError,
    WalltimeError,
)
from hpcdispatch.version import __version__ as __version__

__all__ = [
    "PBS",
    "SLURM",
    "SSH",
    "Cluster",
    "CodeChangedError",
    "Command",
    "CommandError",
    "DependencyError",
    "DispatchError",
    "Dispatcher",
    "JobManager",
    "Local",
    "MaxRestartsReachedError",
    "Run",
    "SubmitError",
    "TaskCrashedError",
    "TaskGraph",
    "TaskTimeoutError",
    "TooManyFailuresError",
    "WalltimeError",
    "checkpoint",
    "current_task",
    "files",
    "list_runs",
    "restore",
    "run_learners",
    "steps",
]

if TYPE_CHECKING:
    from hpcdispatch.client.cluster import Cluster
    from hpcdispatch.client.dispatcher import Dispatcher
    from hpcdispatch.client.files import files
    from hpcdispatch.client.graph import TaskGraph
    from hpcdispatch.client.learners import run_learners
    from hpcdispatch.client.run import Run
    from hpcdispatch.client.views.listing import list_runs
    from hpcdispatch.manager.job_manager import JobManager
    from hpcdispatch.schedulers.local import Local
    from hpcdispatch.schedulers.pbs import PBS
    from hpcdispatch.schedulers.slurm import SLURM
    from hpcdispatch.schedulers.ssh import SSH
    from hpcdispatch.tasks.command import Command
    from hpcdispatch.tasks.context import checkpoint, current_task, restore
    from hpcdispatch.tasks.grid import steps
else:
    # Imported on first use: every slot imports this package, and needs almost none of it.
    _HOMES = {
        "Cluster": "client.cluster",
        "run_learners": "client.learners",
        "Dispatcher": "client.dispatcher",
        "TaskGraph": "client.graph",
        "SSH": "schedulers.ssh",
        "Run": "client.run",
        "list_runs": "client.views.listing",
        "JobManager": "manager.job_manager",
        "checkpoint": "tasks.context",
        "current_task": "tasks.context",
        "restore": "tasks.context",
        "Local": "schedulers.local",
        "PBS": "schedulers.pbs",
        "SLURM": "schedulers.slurm",
        "Command": "tasks.command",
        "steps": "tasks.grid",
        "files": "client.files",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
