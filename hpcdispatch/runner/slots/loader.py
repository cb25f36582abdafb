"""Making a slot like the process that submitted a function, and then loading that function."""

import functools
import itertools
import os
import pickle
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import msgspec
from msgspec.structs import replace

from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import Buffer, list_names
from hpcdispatch.journal.directory import BadBlobError, RunDirectory
from hpcdispatch.journal.records import Code, Stored, Submission
from hpcdispatch.processes import our_module
from hpcdispatch.retries import retried
from hpcdispatch.runner.slots.cleanup import Cleanup
from hpcdispatch.runner.slots.job_variables import JobVariables, needs_new_process
from hpcdispatch.runner.slots.messages import SlotSettings
from hpcdispatch.runner.slots.task_reads import TaskReads
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.user_script import WRAPPERS
from hpcdispatch.tasks.code.fingerprint import python_version
from hpcdispatch.tasks.code.module_state import (
    ModuleChanges,
    ModuleStates,
    apply_changes,
    apply_format_1_changes,
)
from hpcdispatch.tasks.code.modules import (
    OwnModules,
    SavedModules,
    adopt_import_path,
    import_saved,
    is_own,
)
from hpcdispatch.tasks.code.slot_start import SlotStart
from hpcdispatch.tasks.function import SlotSetup
from hpcdispatch.tasks.inputs.listeners import Listeners
from hpcdispatch.tasks.inputs.tracker import ReadTracker
from hpcdispatch.tasks.keys import bound_values, digest
from hpcdispatch.tasks.parent import Inheritance
from hpcdispatch.tasks.process_settings import apply_settings
from hpcdispatch.tasks.site import Site
from hpcdispatch.tasks.values import load_code
from hpcdispatch.tasks.variables import INHERITED, THREAD_SETTINGS, Environment, travelling


class Loader:
    def __init__(
        self, settings: SlotSettings, directory: RunDirectory, fetch: Callable[[Stored], Buffer]
    ) -> None:
        self._settings, self._directory, self._fetch = settings, directory, fetch
        self._job, self._message = dict(os.environ), b""
        if settings.handover >= 0:
            with os.fdopen(settings.handover, "rb") as file:
                self._job, self._message = pickle.load(file)
        self._job_variables = JobVariables(
            self._job, settings.fixed, Path(settings.script), is_batch=settings.is_batch
        )
        self.tracker = ReadTracker(str(directory.path), settings.scratch)
        Listeners(self.tracker).install()
        self.tracker.jobs_own = self._job_variables
        self.reads = TaskReads(self.tracker, directory)
        self.cleanup = Cleanup(self.reads.runs_once)
        #: What may name files for any task of the loaded function.
        self.named: list[object] = []
        self._initialized: dict[str, Any] | None = None
        #: Those that were applied before the initializer, which has the last word on them.
        self._initializers_settings: Stored | None = None
        self._base: Environment | None = None
        #: The variables as the last submitter's made them, whatever imports have set since.
        self._variables = dict(os.environ)

    def take_handover(self) -> bytes:
        message, self._message = self._message, b""
        return message

    def load(self, submission: Submission, message: bytes) -> Callable[..., Any]:
        """Load the function. `message` is its batch, to be handed over if the slot must restart."""
        self._submission, code = submission, submission.code
        self.cleanup.pause()
        if self._initialized is None:
            self._start(submission, message)
        self.tracker.begin(code.directory)
        function = load_function(code, self._fetch, self._initialized or {})
        imported = self.tracker.collect().seen
        self.reads.keep(imported if code.tracks_imports else ())
        if self._base:
            changes = code.environment_changes
            changed = changes and Environment.load(self._fetch_private(changes), self._base)
            self._adopt(changed or self._base, code.directory)
        if code.process_settings and code.process_settings != self._initializers_settings:
            self._initializers_settings = None
            apply_settings(self._fetch(code.process_settings))
        self.tracker.named_variables = code.named_variables
        bound = getattr(function, "args", ()), getattr(function, "keywords", {})
        self.named = [each for each in (*code.named_files, *bound) if each]
        self.reads.loaded(script_globals(function))
        self.cleanup.begin(code.directory)
        return function

    def inheritance(self) -> Inheritance:
        self._slot_start.submission = self._submission
        return Inheritance(
            self._submission, self._setup, self._states, self._base, self._environment
        )

    def _environment(self) -> Environment:
        given = self._submission.options.get("env", {})
        merged = {**self.tracker.variables, **given, **self.cleanup.changed_variables()}
        variables = {name: value for name, value in merged.items() if value is not None}
        return Environment.current()._replace(variables=travelling(variables))

    def _start(self, submission: Submission, message: bytes) -> None:
        code = submission.code
        if code.environment:
            self._base = Environment.load(self._fetch_private(code.environment))
            variables = self._job_variables.over(self._base.variables)
            if self._settings.handover < 0 and needs_new_process(variables):
                self._restart(variables, message)
            self._adopt(self._base, code.directory)
        else:
            self.tracker.variables = self._job
        os.environ.pop(INHERITED, None)
        if not submission.options.get("whole_job"):
            threads = os.environ.get("OMP_NUM_THREADS", "1")
            os.environ.update({name: threads for name in THREAD_SETTINGS if name not in os.environ})
        saved = import_as_submitted(code, self._fetch, self._directory, self._directory.cache)
        self.tracker.saved = dict(saved.sources.values())
        modules = OwnModules(saved.sources)
        self._states = ModuleStates(modules, lambda m: print(m, file=sys.stderr), Site())
        submitted: dict[str, Any] = {}
        changes = self._change_modules(code, submitted, later=False)
        start = SlotStart(submission, changes.patches, changes.caches)
        self._slot_start = self._states.start = start
        if code.initializer and code.process_settings:
            self._initializers_settings = None if submission.parent else code.process_settings
            apply_settings(self._fetch(code.process_settings))
        self.tracker.begin(code.directory)
        self._setup = SlotSetup(initializer := load_initializer(code, self._fetch), code.uploads)
        initializers = initializer_globals(initializer)
        if initializer:
            with start.initializing(initializers):
                initializer()
        self.reads.keep(self.tracker.collect().seen)
        start.initial_script = submitted | initializers
        self._change_modules(code, initializers, later=True)
        self._initialized = start.script = submitted | initializers

    def _change_modules(self, code: Code, script: dict[str, Any], *, later: bool) -> ModuleChanges:
        self.tracker.begin(code.directory)
        changes, edited = change_modules(code, self._fetch, script, later=later)
        imported = self.tracker.collect().seen
        self.reads.keep(imported if code.tracks_imports or edited else ())
        return changes

    def _fetch_private(self, environment: Stored) -> Buffer:
        try:
            return self._fetch(environment)
        except BadBlobError as error:
            raise BadBlobError(f"{error} It held the task's variables.") from None

    def _adopt(self, environment: Environment, directory: str) -> None:
        variables = self._job_variables.over(environment.variables)
        variables["PWD"] = directory
        if WRAPPERS in variables and "PATH" in variables:
            variables["PATH"] = f"{variables[WRAPPERS]}:{variables['PATH']}"
        if self._settings.is_batch:  # The job may have been submitted for another client.
            names = {batch.directory_variable for batch in BATCH_SYSTEMS} & variables.keys()
            variables |= dict.fromkeys(names, directory)
        for name in self._variables.keys() - variables.keys():
            os.environ.pop(name, None)
        os.environ.update(variables.items() - self._variables.items())
        self._variables, self.tracker.variables = variables, environment.variables
        time.tzset()
        os.umask(environment.umask)
        sys.argv = [*environment.argv]

    def _restart(self, variables: Mapping[str, str], message: bytes) -> None:
        """Restart the slot, since the loader and Python read some variables only at the start."""
        settings = self._settings
        with tempfile.TemporaryFile() as handover:
            pickle.dump((self._job, message), handover)
            handover.seek(0)
            for fd in (*settings.descriptors, handover.fileno()):
                os.set_inheritable(fd, True)
            settings = msgspec.structs.replace(settings, handover=handover.fileno())
            argv = our_module("runner.slots.process", msgspec.json.encode(settings).decode())
            os.execve(argv[0], argv, variables)


def import_as_submitted(
    code: Code, fetch: Callable[[Stored], Buffer], directory: RunDirectory, cache: Path
) -> SavedModules:
    """Import the saved modules, once per slot. Other ones need another slot."""
    if code.python != python_version():
        raise DispatchError(
            f"The tasks were submitted from Python {code.python}, but this job runs Python "
            f"{python_version()} ({sys.executable}). Point `python` or `setup` at a Python "
            f"{code.python}."
        )
    retried(os.chdir)(code.directory)
    adopt_import_path(code.path)
    if code.uploads:
        folder = directory.uploads / code.uploads
        archives = [
            folder / n for n in sorted(list_names(folder)) if n.endswith((".zip", ".egg", ".whl"))
        ]
        sys.path[:0] = map(str, [folder, *archives])
        os.environ["HPCDISPATCH_UPLOADS"] = str(folder)
    saved = SavedModules(fetch(code.modules))
    # Compiled code has the values of globals built in, so each client's state has its own.
    state = code.modules, code.module_state, code.later_state, code.environment
    compiled = digest(msgspec.msgpack.encode(state))
    import_saved(saved, cache / compiled.hex())
    return saved


def change_modules(
    code: Code, fetch: Callable[[Stored], Buffer], script: dict[str, Any], *, later: bool
) -> tuple[ModuleChanges, bool]:
    """Make the submitter's changes to its modules or, if `later`, those of a child's parent.
    See `apply_changes`."""
    if code.changed_globals and not later:
        apply_format_1_changes(fetch(code.changed_globals))
    state = code.later_state if later else code.module_state
    if not state:
        return ModuleChanges([], [], [], {}, {}, []), False
    return apply_changes(fetch(state), script)


def load_initializer(code: Code, fetch: Callable[[Stored], Buffer]) -> Callable[..., Any] | None:
    stored = code.initializer
    return load_function(replace(code, function=stored), fetch, {}) if stored else None


def initializer_globals(initializer: Callable[..., Any] | None) -> dict[str, Any]:
    """The script's globals that it has, for the tasks to share."""
    return next(script_globals(initializer), {}) if initializer else {}


def script_globals(function: object) -> Iterator[dict[str, Any]]:
    functions = _functions_within(function)
    return (f.__globals__ for f in functions if f.__globals__.get("__name__") == "__main__")


def load_function(
    code: Code, fetch: Callable[[Stored], Buffer], initialized: dict[str, Any]
) -> Callable[..., Any]:
    retried(os.chdir)(code.directory)
    script = sys.modules["__main__"] = ModuleType("__main__")
    function: Callable[..., Any] = load_code(fetch(code.function), initialized)
    inner = _functions_within(function)
    for namespace in script_globals(function):
        namespace.update(initialized)
    # A script's functions arrive by value, but multiprocessing looks them up by name.
    for each in inner:
        if each.__globals__.get("__name__") == "__main__":
            vars(script).update({each.__name__: each, **each.__globals__})
    reseed_for(function)
    return function


def reseed_for(function: Callable[..., Any]) -> None:
    inner = _functions_within(function)
    namespaces = [each.__globals__ for each in inner if is_own(each.__globals__.get("__name__"))]
    namespaces += [vars(module) for name, module in list(sys.modules.items()) if is_own(name)]
    held = [function, *(value for namespace in namespaces for value in namespace.values())]
    held += (value for each in inner for value in _held_by(each))
    _reseed([*held, *(member for value in held for member in _members(value))])


def _functions_within(function: object) -> list[FunctionType]:
    """The function, those that it wraps or closes over, or the methods of a callable object."""
    found, todo = [], [function]
    while todo:
        value = todo.pop()
        if isinstance(value, FunctionType):
            if value not in found:
                found.append(value)
                todo += filter(callable, _held_by(value))
        elif wrapped := getattr(value, "func", None) or getattr(value, "__func__", None):
            todo.append(wrapped)
        else:
            todo += (m for m in vars(type(value)).values() if isinstance(m, FunctionType))
    return found


def _held_by(function: FunctionType) -> list[Any]:
    """Its bound values, and its attributes, which travel with it but are no part of a key."""
    attributes = (value for name, value in vars(function).items() if not name.startswith("__"))
    return [*bound_values(function), *attributes]


def _members(value: Any) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return [*value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return itertools.islice(value.values() if isinstance(value, dict) else value, 1000)
    owner = value.__self__ if isinstance(value, MethodType) else value
    return getattr(owner, "__dict__", {}).values() if is_own(type(owner).__module__) else ()


def _reseed(values: Iterable[object]) -> None:
    """Reseed the generators among the values, or every slot's copy would give the same numbers."""
    numpy_random = sys.modules.get("numpy.random")
    for value in values:
        # `from random import random` gives a method of a generator.
        owner: Any = getattr(value, "__self__", value) if callable(value) else value
        is_legacy = numpy_random and isinstance(owner, numpy_random.RandomState)
        if is_legacy or isinstance(owner, random.Random):
            owner.seed()
        elif numpy_random and isinstance(owner, numpy_random.Generator):
            owner.bit_generator.state = type(owner.bit_generator)().state
    random.seed()
    if numpy_random:
        numpy_random.seed()
