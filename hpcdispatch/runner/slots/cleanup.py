"""What one task may change in its process, and the next must not see."""

import _signal  # type: ignore[import-not-found]
import logging
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from hpcdispatch.retries import retried
from hpcdispatch.tasks import process_settings
from hpcdispatch.tasks.inputs.hooks import before_functions, before_method
from hpcdispatch.tasks.process_settings import SETTINGS, current_settings, loaded_settings
from hpcdispatch.tasks.variables import raw_variables

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Cleanup:
    """What is quick to look at is compared after each task. Of the rest, each change is noted."""

    def __init__(self, runs_once: Callable[[], bool]) -> None:
        """`runs_once` tells code that runs once in a process, such as an import."""
        self._runs_once = runs_once
        self._is_watching = self._is_importing = False
        self._undo: dict[object, Callable[[], object]] = {}
        self._directory: weakref.finalize[..., Any] | None = None
        self._install()

    def _install(self) -> None:
        set_umask, set_mask = os.umask, signal.pthread_sigmask

        def on_umask(_: int) -> None:
            if self._is_new("umask"):
                set_umask(umask := set_umask(0o077))
                self._undo["umask"] = lambda: set_umask(umask)

        def on_mask(*_: object) -> None:
            if self._is_new("mask"):
                mask = _signal.pthread_sigmask(signal.SIG_BLOCK, [])
                self._undo["mask"] = lambda: set_mask(signal.SIG_SETMASK, mask)

        listeners: dict[Callable[..., Any], Callable[..., None]] = {
            signal.signal: self._on_handler,
            **dict.fromkeys((signal.alarm, signal.setitimer), self._on_timer),
            set_mask: on_mask,
            set_umask: on_umask,
            logging.basicConfig: self._on_basic_config,
            logging.disable: self._on_disable,
        }
        before_functions(listeners)
        for name in ("addHandler", "removeHandler", "addFilter", "__setattr__"):
            before_method(logging.Logger, name, self._on_logger)
        run_module = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            with self._keeping_changes():
                run_module(loader, module)

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]

    def _is_new(self, what: object) -> bool:
        return self._is_watching and what not in self._undo and not self._runs_once()

    def _on_handler(self, number: int, *_: object, **__: object) -> None:
        is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("hpcdispatch.")
        if not is_ours and self._is_new(number) and (old := signal.getsignal(number)) is not None:
            self._undo[number] = lambda: signal.signal(number, old)

    def _on_timer(self, *_: object) -> None:
        if self._is_watching:  # First, so that none fires once its handler has gone.
            self._undo = {"timers": _stop_timers, **self._undo}

    def _on_basic_config(self, **_: object) -> None:
        # It does nothing while there is a handler, and the stand-in must not count as one.
        process_settings.remove_submitter_handler()

    def _on_disable(self, *_: object, **__: object) -> None:
        if self._is_new("disable"):
            level = logging.root.manager.disable
            self._undo["disable"] = lambda: logging.disable(level)

    def _on_logger(self, logger: logging.Logger, *_: object, **__: object) -> None:
        if "_cache" in vars(logger) and self._is_new(logger):  # Its last attribute to be made.
            before = logger.level, logger.propagate, logger.disabled
            handlers, filters = logger.handlers[:], logger.filters[:]
            self._undo[logger] = lambda: _restore_logger(logger, before, handlers, filters)

    def begin(self, directory: str) -> None:
        """Take the process as it is for how each task should find it."""
        if self._directory:
            self._directory()
        # Going back by name would ask a shared file system after each task.
        self._directory_name = directory
        self._directory_fd = retried(os.open)(directory, getattr(os, "O_PATH", os.O_RDONLY))
        self._directory = weakref.finalize(self, os.close, self._directory_fd)
        self._variables, self._raw_variables = dict(os.environ), raw_variables()
        self._raw_copy = dict(self._raw_variables)
        self._argv = [*sys.argv]
        self._settings: dict[str, Any] = {}
        self._find_settings()
        self._is_watching = True

    def changed_variables(self) -> dict[str, str | None]:
        """Those that the running task has set or unset."""
        before, now = self._variables, dict(os.environ)
        return {k: now.get(k) for k in {**before, **now} if before.get(k) != now.get(k)}

    def saw_handler(self) -> bool:
        """Whether the task has at any time set a handler for a job's signals."""
        return signal.SIGTERM in self._undo or signal.SIGUSR1 in self._undo

    def pause(self) -> None:
        self._is_watching = False

    def _find_settings(self) -> None:
        self._module_count = len(sys.modules)
        self._getters = [(name, setting.get, module) for name, setting, module in loaded_settings()]
        for name, get, module in self._getters:
            self._settings.setdefault(name, get(module))

    @contextmanager
    def _keeping_changes(self) -> Iterator[None]:
        """Keep the changes that an import makes, since the next task will not repeat it."""
        if self._is_importing or not self._is_watching:
            yield
            return
        settings, variables = current_settings(), dict(raw_variables())
        self._is_importing = True
        try:
            yield
        finally:
            self._is_importing = False
        self._settings |= {k: v for k, v in current_settings().items() if settings.get(k) != v}
        added = dict(raw_variables().items() - variables.items())
        self._raw_copy |= added
        self._variables |= {os.fsdecode(k): os.fsdecode(v) for k, v in added.items()}

    def remove(self) -> None:
        try:
            os.fchdir(self._directory_fd)
        except OSError:  # Its handle has gone stale.
            retried(os.chdir)(self._directory_name)
        if self._undo:
            self._is_watching = False
            for undo in self._undo.values():
                with suppress(OSError, ValueError):  # The task's own call failed in the same way.
                    undo()
            self._undo, self._is_watching = {}, True
        if self._raw_variables != self._raw_copy:
            os.environ.clear()
            os.environ.update(self._variables)
            time.tzset()
        if sys.argv != self._argv:
            sys.argv = [*self._argv]
        if len(sys.modules) != self._module_count:
            self._find_settings()
        for name, get, module in self._getters:
            if get(module) != self._settings[name]:
                SETTINGS[name].put(module, self._settings[name])


def _stop_timers() -> None:
    for timer in _TIMERS:
        signal.setitimer(timer, 0)


def _restore_logger(
    logger: logging.Logger,
    before: tuple[int, bool, bool],
    handlers: list[logging.Handler],
    filters: list[Any],
) -> None:
    for handler in logger.handlers:
        if handler not in handlers:
            handler.flush()
    level, logger.propagate, logger.disabled = before
    logger.setLevel(level)
    logger.handlers, logger.filters = handlers, filters
