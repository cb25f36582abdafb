"""What tasks find where they run: a folder, files, variables and packages.

A client asks its `Site` for these, and never its own machine, which may be a laptop.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

from hpcdispatch.file_io import is_absent, list_names
from hpcdispatch.retries import is_transient, retried
from hpcdispatch.tasks.code.installation import Installation, installation_of
from hpcdispatch.tasks.code.modules import OwnModules, own_import_path
from hpcdispatch.tasks.inputs.declared import contents_of, stamp
from hpcdispatch.tasks.reads import Read
from hpcdispatch.tasks.variables import Environment

P = ParamSpec("P")
T = TypeVar("T")


class Input(NamedTuple):
    path: str
    #: The same for glob, if it was written with a wildcard. A parameter's value holds none.
    pattern: str | None


#: The inputs and the outputs of one call.
CallFiles = tuple[list[Input], list[str]]


class Site:
    """This machine, as it is at each moment. A path is absolute, or relative to `cwd`."""

    is_remote = False

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call one of our functions there."""
        return function(*args, **kwargs)

    def environment(self) -> Environment:
        return Environment.current()

    def installation(self, names: Collection[str], own: OwnModules) -> Installation:
        """What it has of the modules that some code uses."""
        return installation_of(names)

    def check_imports(self, reads: Iterable[Read]) -> None:
        """Refuse code whose import read files here that would give it other values there."""

    def check_not_left_behind(self, path: str) -> None:
        """Refuse a file that only the client's own machine has."""

    def note_variables(self, names: Iterable[str]) -> None:
        """Tell of those of them that only the client's own machine has."""

    # Paths

    @property
    def cwd(self) -> str:
        return os.getcwd()

    def counterpart(self, path: str) -> str:
        """What an absolute path of the client's own stands for there."""
        return path

    def import_path(self) -> list[str]:
        """The client's `own_import_path`, for tasks."""
        return [each and self.counterpart(each) for each in own_import_path()]

    def expand_user(self, path: str) -> str:
        if not path.startswith("~"):
            return path
        user, slash, rest = path.partition("/")
        return self._ask(os.path.expanduser, user) + slash + rest

    def absolute(self, path: str) -> str:
        return os.path.normpath(path if os.path.isabs(path) else os.path.join(self.cwd, path))

    def relative(self, path: str) -> str:
        return os.path.relpath(self.absolute(path), self.cwd)

    # Files

    def _ask(self, question: Callable[[str], T], path: str) -> T:
        return question(path)

    def exists(self, path: str) -> bool:
        return bool(self._ask(_mode_of, self.absolute(path)))

    def is_file(self, path: str) -> bool:
        return stat.S_ISREG(self._ask(_mode_of, self.absolute(path)))

    def is_dir(self, path: str) -> bool:
        return stat.S_ISDIR(self._ask(_mode_of, self.absolute(path)))

    def is_link(self, path: str) -> bool:
        return self._ask(os.path.islink, self.absolute(path))

    def is_absent(self, path: str) -> bool:
        """Whether it is not there, whatever the host has cached."""
        return self._ask(_is_absent, self.absolute(path))

    def names_in(self, folder: str) -> list[str]:
        return self._ask(_names_in, self.absolute(folder))

    def stamp(self, paths: Iterable[str]) -> bytes:
        return stamp(paths, lambda path: self._ask(contents_of, path))

    def prefetch(self, calls: Iterable[CallFiles]) -> None:
        """Look at these files together, where each look would take a round trip."""

    def clear_cache(self) -> None:
        """Forget what was seen of the files, if anything is remembered."""


_stat = retried(os.stat, for_task=True)


def _mode_of(path: str) -> int:
    """Zero if there is no such file."""
    try:
        return _stat(path).st_mode
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise
        return 0


def _is_absent(path: str) -> bool:
    return is_absent(Path(path))


def _names_in(folder: str) -> list[str]:
    try:
        return list_names(Path(folder))
    except PermissionError:  # As in the shell.
        return []
