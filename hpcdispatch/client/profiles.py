"""Profiles: named sets of options. What is given outranks the project's, and that the user's."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hpcdispatch.client.jobqueue_options import adopt_options
from hpcdispatch.client.location import Location
from hpcdispatch.client.option_names import JOB_KEYS, RUN_KEYS, TASK_KEYS
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError, UsageTypeError, suggest
from hpcdispatch.options import (
    Options,
    changed,
    declared,
    overlaid,
    restored,
    user_path,
)
from hpcdispatch.processes import our_module
from hpcdispatch.schedulers import BY_NAME, default_scheduler
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.settings import RunSettings, TaskOptions

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")
SomeOptions = TypeVar("SomeOptions", bound=Options)

_PROJECT_FILE = "hpcdispatch.toml"
_FROM_JOBQUEUE = ("jobqueue:slurm", "jobqueue:pbs")


class _Layer(NamedTuple):
    name: str
    origin: str
    values: dict[str, Any]


class Profile:
    """A named set of options, merged from the user's file and the project's."""

    def __init__(
        self, name: str | None, scheduler: str | None = None, beneath: Sequence[_Layer] = ()
    ) -> None:
        """Without a name it is `default`, unless that is for another scheduler than the given."""
        self._layers = _find_layers(name, beneath)
        kinds = (layer.values.get("scheduler") for layer in reversed(self._layers))
        self._own_kind: str | None = next(filter(None, kinds), None)
        self._kind = scheduler or self._own_kind
        if name is None and self._layers:
            if self._own_kind in (None, self._kind):
                say(f"Using {' and '.join(layer.origin for layer in self._layers)}.")
            else:
                self._layers = []

    def scheduler(self, given: Mapping[str, Any]) -> Scheduler:
        kind, choice = (BY_NAME[self._kind], "") if self._kind else default_scheduler()
        if choice:
            say(choice)
        keys = JOB_KEYS if self._kind and self._kind == self._own_kind else set(declared(kind))
        return self._lay(kind, keys, given)

    def settings(self, given: Mapping[str, Any]) -> RunSettings:
        return self._lay(RunSettings, RUN_KEYS, given)

    def task_options(self, given: Mapping[str, Any]) -> TaskOptions:
        return self._lay(TaskOptions, TASK_KEYS, given)

    def _lay(
        self, kind: type[SomeOptions], keys: set[str], given: Mapping[str, Any]
    ) -> SomeOptions:
        options = restored(kind, {})
        for _, origin, values in self._layers:
            layer = {k.removeprefix("task_"): v for k, v in values.items() if k in keys}
            try:
                options = overlaid(options, layer)
            except UsageError as error:
                raise UsageError(f"In {origin}: {error}") from None
        return changed(options, **given)


def profile_at(location: Location, name: str | None, scheduler: str | None = None) -> Profile:
    """The profile on the run's machine, laid over those of this one that are meant for there."""
    own = []
    if remote := location.directory.remote:
        own = _remote_layers(name, remote.host) if name else _remote_layers(remote.host, "default")
    return location.call(Profile, name, scheduler, own)


def remote_python_for(host: str, name: str | None) -> str | None:
    """From this machine's profiles: that of this name, else the host's, else the default."""
    layers = _remote_layers(*filter(None, [name]), host, "default")
    return layers[-1].values["remote_python"] if layers else None


def _remote_layers(*names: str) -> list[_Layer]:
    """Those that have `remote_python`. The first name's come last, and so outrank the others."""
    files = {path: _read(path) for path in _profile_files()}
    return [
        layer
        for name in reversed(dict.fromkeys(names))
        for path, tables in files.items()
        if name in tables and "remote_python" in (layer := _layer(path, name, tables[name])).values
    ]


def resolve(
    location: Location, scheduler: T, options: Mapping[str, Any]
) -> tuple[T | Scheduler, RunSettings, TaskOptions]:
    """The scheduler, settings and task options. For a name or None, a profile supplies them."""
    settings = RunSettings(**options)
    if scheduler is not None and not isinstance(scheduler, str):
        return scheduler, settings, TaskOptions()
    profile = profile_at(location, scheduler)
    return location.call(profile.scheduler, {}), profile.settings(options), profile.task_options({})


def as_scheduler(location: Location, scheduler: object) -> Scheduler:
    if isinstance(scheduler, str):
        scheduler = location.call(profile_at(location, scheduler).scheduler, {})
    if not isinstance(scheduler, Scheduler):
        raise UsageTypeError(
            f"{scheduler!r} is not a scheduler. Pass SLURM(...), PBS(...), SSH(...), Local() or a "
            "profile's name."
        )
    return scheduler


def _find_layers(name: str | None, beneath: Sequence[_Layer]) -> list[_Layer]:
    if name in _FROM_JOBQUEUE:
        return [*beneath, _from_jobqueue(name.partition(":")[2])]
    files = {path: _read(path) for path in _profile_files()}
    wanted = name or "default"
    layers = [_layer(path, wanted, each[wanted]) for path, each in files.items() if wanted in each]
    if name is not None and not any(each.name == name for each in (*beneath, *layers)):
        known = {*_FROM_JOBQUEUE, *(each for tables in files.values() for each in tables)}
        raise UsageError(
            f"There is no profile {name!r} in {_user_file()}, or in an {_PROJECT_FILE} in this "
            f"folder or above. {suggest(name, known)}"
        )
    return [*beneath, *layers]


def _user_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(folder, "hpcdispatch/profiles.toml")


def _profile_files() -> Iterator[Path]:
    if os.path.isfile(_user_file()):  # noqa: PTH113  Never raises.
        yield _user_file()
    candidates = (folder / _PROJECT_FILE for folder in (Path.cwd(), *Path.cwd().parents))
    if nearest := next(filter(os.path.isfile, candidates), None):
        if nearest.lstat().st_uid in (os.geteuid(), 0):
            yield nearest
        else:
            say(f"{nearest} is ignored, since it can run code and is not yours. Copy it to use it.")


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} cannot be read: {error}. It must be TOML in UTF-8, with text in plain quotes, "
            'as in walltime = "4h".'
        ) from None
    for key, value in tables.items():
        if not isinstance(value, dict):
            raise UsageError(
                f"In {path}, {key} is in no profile. Put a line like [default] above it."
            )
    return tables


def _layer(path: Path, name: str, table: dict[str, Any]) -> _Layer:
    origin = f"the profile {name!r} of {path}"
    known = {"scheduler", "remote_python", *JOB_KEYS, *RUN_KEYS, *TASK_KEYS}
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if (key := min(values.keys() - known, default=None)) is not None:
        raise UsageError(f"In {origin}, {key!r} is not an option. {suggest(key, known)}")
    if "scheduler" in values:
        values["scheduler"] = kind = str(values["scheduler"]).lower()
        if kind not in BY_NAME:
            raise UsageError(f"In {origin}, {kind!r} is not a scheduler. {suggest(kind, BY_NAME)}")
    if isinstance(template := values.get("template"), str) and "\n" not in template:
        values["template"] = path.parent / user_path(template)
    return _Layer(name, origin, values)


def _from_jobqueue(kind: str) -> _Layer:
    """Read dask-jobqueue's settings, in a subprocess since importing Dask has side effects."""
    origin = f"dask-jobqueue's configuration for {kind}"
    argv = our_module("engines.jobqueue_config", kind)
    done = subprocess.run(argv, capture_output=True, text=True, cwd="/")
    if done.returncode:
        raise UsageError(f"{origin} cannot be read. {done.stderr.strip()[-500:]}")
    values, left_behind, warning = json.loads(done.stdout)
    if not (values or left_behind):
        say(f"{origin} has no settings, so the defaults hold.")
    if warning:
        say(warning)
    values, refused = adopt_options(kind, values) if values else ({}, [])
    if left_behind := [*left_behind, *refused]:
        say(f"From {origin}, these cannot be carried over: {', '.join(left_behind)}.")
    return _Layer(kind, origin, {"scheduler": kind, **values})
