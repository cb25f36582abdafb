"""Making a slot like the process that submitted a function, and then loading that function."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from hpcdispatch.errors import DispatchError
from hpcdispatch.files import Buffer
from hpcdispatch.journal.directory import BadBlobError, RunDirectory
from hpcdispatch.journal.records import Code, Stored, Submission
from hpcdispatch.processes import our_module
from hpcdispatch.runner.slots.cleanup import Cleanup
from hpcdispatch.runner.slots.functions import (
    import_as_submitted,
    initialize,
    load_function,
    script_globals,
)
from hpcdispatch.runner.slots.job_variables import JobVariables, needs_new_process
from hpcdispatch.runner.slots.messages import SlotSettings
from hpcdispatch.runner.slots.task_reads import TaskReads
from hpcdispatch.tasks.code.module_state import apply_changes, apply_format_1_changes
from hpcdispatch.tasks.environment import Environment
from hpcdispatch.tasks.inputs.listeners import Listeners
from hpcdispatch.tasks.inputs.tracker import Tracker
from hpcdispatch.tasks.process_settings import apply_settings
from hpcdispatch.tasks.variables import INHERITED, THREAD_SETTINGS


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
        self.tracker = Tracker(str(directory.path))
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
        """`message` is the batch that brought it, to be handed over if the slot must restart."""
        code = submission.code
        self.cleanup.pause()
        if self._initialized is None:
            self._start(submission, message)
        self.tracker.begin(code.directory)
        function = load_function(code, self._fetch, self._initialized or {})
        imported = self.tracker.collect().seen
        self.reads.keep(imported if code.tracks_imports else ())
        if self._base:
            changes = code.environment_changes
            changed = changes and Environment.load(self._private(changes), self._base)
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

    def _start(self, submission: Submission, message: bytes) -> None:
        code = submission.code
        if code.environment:
            self._base = Environment.load(self._private(code.environment))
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
        saved = import_as_submitted(code, self._fetch, self._directory)
        self.tracker.saved = dict(saved.sources.values())
        script = self._change_modules(code)
        if code.initializer and code.process_settings:
            self._initializers_settings = code.process_settings
            apply_settings(self._fetch(code.process_settings))
        self.tracker.begin(code.directory)
        self._initialized = script | initialize(code, self._fetch)
        self.reads.keep(self.tracker.collect().seen)

    def _change_modules(self, code: Code) -> dict[str, Any]:
        script: dict[str, Any] = {}
        self.tracker.begin(code.directory)
        edited = False
        if code.changed_globals:
            apply_format_1_changes(self._fetch(code.changed_globals))
        if code.module_state:
            script, edited = apply_changes(self._fetch(code.module_state))
        imported = self.tracker.collect().seen
        self.reads.keep(imported if code.tracks_imports or edited else ())
        return script

    def _private(self, environment: Stored) -> Buffer:
        try:
            return self._fetch(environment)
        except BadBlobError as error:
            raise DispatchError(
                f"{error} It held their variables. Submit the tasks again."
            ) from None

    def _adopt(self, environment: Environment, directory: str) -> None:
        variables = self._job_variables.over(environment.variables)
        variables["PWD"] = directory
        for name in self._variables.keys() - variables.keys():
            os.environ.pop(name, None)
        os.environ.update(variables.items() - self._variables.items())
        self._variables, self.tracker.variables = variables, environment.variables
        time.tzset()
        os.umask(environment.umask)
        sys.argv = [*environment.argv]

    def _restart(self, variables: Mapping[str, str], message: bytes) -> None:
        """The loader and Python itself read some variables only as a process starts."""
        settings = self._settings
        with tempfile.TemporaryFile() as handover:
            pickle.dump((self._job, message), handover)
            handover.seek(0)
            for fd in (settings.connection, settings.tickets, settings.warning, handover.fileno()):
                os.set_inheritable(fd, True)
            settings = msgspec.structs.replace(settings, handover=handover.fileno())
            argv = our_module("runner.slots.process", msgspec.json.encode(settings).decode())
            os.execve(argv[0], argv, variables)
