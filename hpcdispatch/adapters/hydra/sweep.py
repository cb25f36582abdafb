"""Running the batches of one Hydra sweep, in one run."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from hpcdispatch.adapters.hydra.earlier import EarlierTrials
from hpcdispatch.adapters.hydra.keys import OF_THE_SWEEP
from hpcdispatch.adapters.hydra.trial import Trial, TrialRunner, code_reads_number
from hpcdispatch.adapters.wrapper import Wrapper
from hpcdispatch.client.dispatcher import Dispatcher, calls_of
from hpcdispatch.client.futures import TaskFuture, task_of
from hpcdispatch.client.location import local_only
from hpcdispatch.client.option_names import split_options
from hpcdispatch.client.profiles import Profile
from hpcdispatch.errors import CodeChangedError, DispatchError
from hpcdispatch.journal.records import HIDDEN
from hpcdispatch.journal.task import OPEN
from hpcdispatch.options import stored
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.keys import Encoder
from hpcdispatch.tasks.values import Keyed
from hpcdispatch.units import count_of

log = logging.getLogger(__name__)


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except CodeChangedError as error:
        advice = "With Hydra, that is hydra.launcher.on_code_change=..."
        raise CompactHydraException(f"{error} {advice}") from None
    except DispatchError as error:
        raise CompactHydraException(str(error)) from None


class HydraSweep(Callback):
    """It keeps its Dispatcher, and so its jobs, until Hydra says that the sweep has ended."""

    def __init__(
        self,
        options: Mapping[str, Any],
        context: HydraContext,
        function: TaskFunction,
        config: DictConfig,
    ) -> None:
        setup_globals()
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        self._context, self._base = context, config
        self._name = options["name"] or config.hydra.job.name
        runner = TrialRunner(function, context)
        self._function = Wrapper(function, runner, runner.resolvers())
        self._code_reads_number = code_reads_number()
        with _without_traceback():
            self._dispatcher, tasks = _open({**options, "name": self._name})
        self._calls = calls_of(self._dispatcher).with_all(tasks)
        self._results = self._calls.results
        self._earlier = EarlierTrials(self._results, self._name, self._likeness)
        context.callbacks.callbacks.append(self)

    def _likeness(self, trial: Trial) -> bytes:
        overrides = [*trial.config.hydra.overrides.task]
        return Encoder().encode((overrides, trial.identity(self._code_reads_number)))

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        log.info(f"Launching {len(batch)} jobs in the run {self._results.connection}")
        rows, folders, redone = [], [], []
        for number, overrides in enumerate(batch, first):
            log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
            composed = self._context.config_loader.load_sweep_config(self._base, [*overrides])
            trial = Trial.numbered(composed, number)
            folders.append(Path(trial.output_dir))
            trial.output_dir = self._earlier.take_folder(trial) or trial.output_dir
            rows.append(self._row(trial, overrides))
            redone.append(self._earlier.has_lost_files(trial))
        with _without_traceback():
            futures = self._submit(rows, redone)
            trials = [self._earlier.load(task_of(future)) for future in futures]
            for folder, trial in zip(folders, trials, strict=True):
                _link(folder, Path(trial.output_dir))
            return list(map(_job_return, trials, futures))

    def _submit(self, rows: list[dict[str, Any]], redone: list[bool]) -> list[TaskFuture]:
        futures = {}
        for is_redone, calls in (False, self._calls), (True, self._calls.with_options(force=True)):
            if chosen := [row for row, each in zip(rows, redone, strict=True) if each is is_redone]:
                futures[is_redone] = iter(calls.parameter_sweep(self._function, chosen).futures)
        if count := sum(redone):
            again = count_of(count, "finished trial")
            log.info(f"Running {again} again, whose folders were deleted or used by other trials.")
        return [next(futures[each]) for each in redone]

    def _row(self, trial: Trial, overrides: Sequence[str]) -> dict[str, Any]:
        parsed = OverridesParser.create().parse_overrides([*filter_overrides(overrides)])
        row: dict[str, Any] = {each.get_key_element().lstrip("+~"): each.value() for each in parsed}
        row.setdefault("output_dir", Keyed(None, trial.output_dir))
        return row | {HIDDEN: Keyed(trial.identity(self._code_reads_number), trial.dump())}

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        self._dispatcher.shutdown()


def _open(options: Mapping[str, Any]) -> tuple[Dispatcher, TaskOptions]:
    plain: Any = OmegaConf.to_container(OmegaConf.create({**options}), resolve=True)
    given = {key: value for key, value in plain.items() if value is not None}
    run_dir, name = given.pop("run_dir", None), given.pop("profile", None)
    local_only(run_dir, "Hydra's launcher")
    of_the_sweep = {key: given.pop(key) for key in OF_THE_SWEEP if key in given}
    split = split_options(given, "hydra.launcher")
    profile = Profile(name, split["scheduler"])
    tasks = profile.task_options(split["task_options"] | of_the_sweep)
    scheduler, settings = (
        profile.scheduler(split["job_options"]),
        profile.settings(split["settings"]),
    )
    return Dispatcher(run_dir, scheduler, **stored(settings)), tasks


def _link(folder: Path, actual: Path) -> None:
    """Have this sweep's folder show a trial that an earlier sweep has begun."""
    if folder != actual:
        with suppress(OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.symlink_to(actual)


def _job_return(trial: Trial, future: TaskFuture) -> JobReturn:
    config, returned = trial.config, JobReturn()
    returned.overrides, returned.task_name = [*config.hydra.overrides.task], config.hydra.job.name
    returned.cfg = trial.task_config
    returned.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
    returned.hydra_cfg.hydra._set_parent(config)  # As Hydra does, for its interpolations.
    returned.working_dir = trial.output_dir if _changes_directory(config) else str(Path.cwd())
    try:
        returned.return_value, returned.status = future.result(), JobStatus.COMPLETED
    except Exception as error:
        if task_of(future).status is OPEN:
            raise  # The whole run has stopped.
        returned.return_value, returned.status = error, JobStatus.FAILED
    return returned


def _changes_directory(config: DictConfig) -> bool:
    chdir = config.hydra.job.chdir
    return not version.base_at_least("1.2") if chdir is None else bool(chdir)
