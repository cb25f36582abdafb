"""The cluster, as the tasks of a remote run find it."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdispatch.client.remote.packages import RemotePackages
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.tasks import reads
from hpcdispatch.tasks.code.installation import Installation
from hpcdispatch.tasks.code.modules import OwnModules
from hpcdispatch.tasks.params.patterns import FileTree
from hpcdispatch.tasks.reads import Kind, Read
from hpcdispatch.tasks.site import CallFiles, P, Site, T
from hpcdispatch.tasks.variables import Environment, is_compared

Answers = dict[tuple[Callable[[str], Any], str], Any]
_CALLS_AT_ONCE = 2000
_LIBRARY = re.compile(r"\.(so|dylib)(\.|$)")


class _CachedSite(Site):
    """Remembers each answer about a file."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.answers: Answers = {}

    @property
    def cwd(self) -> str:
        return self._folder

    def _ask(self, question: Callable[[str], T], path: str) -> T:
        if (question, path) not in self.answers:
            self.answers[question, path] = self.call(question, path)
        answer: T = self.answers[question, path]
        return answer

    def clear_cache(self) -> None:
        self.answers = {}


class RemoteSite(_CachedSite):
    is_remote = True

    def __init__(self, call: Callable[..., Any], host: str, folder: str) -> None:
        super().__init__(folder)
        self._call, self._host, self._packages = call, host, RemotePackages(call, host)
        #: The client's folders that stand for some of the cluster's. The first that fits counts.
        self._counterparts = {Path.cwd(): Path(folder)}
        self._own_folder = Path.cwd()
        self._cwds = {str(self._own_folder): folder}
        self._told_of: set[str] = set()

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        value: T = self._call(function, *args, **kwargs)
        return value

    @property
    def cwd(self) -> str:
        """Tasks follow the client into a subfolder."""
        if (here := os.getcwd()) not in self._cwds:  # noqa: PTH109  It is asked for each call.
            self._cwds[here] = self._subfolder(Path(here))
        return self._cwds[here]

    def _subfolder(self, here: Path) -> str:
        if not here.is_relative_to(self._own_folder):
            raise UsageError(
                f"The current folder is now {here}, outside {self._own_folder}, which stands for "
                f"{self._host}:{self._folder}. Change back, or make the Dispatcher in this folder."
            )
        there = str(self._folder / here.relative_to(self._own_folder))
        if not self.call(os.path.isdir, there):
            raise UsageError(
                f"Tasks would start in {there}, and {self._host} has no such folder. Make it "
                f"there, or submit from {self._own_folder}."
            )
        return there

    @cached_property
    def login_environment(self) -> Environment:
        return self.call(Environment.current)

    def environment(self) -> Environment:
        return self.login_environment._replace(argv=[*sys.argv])

    def installation(self, names: Collection[str], own: OwnModules) -> Installation:
        return self._packages.installation(names, own, self.import_path())

    def check_imports(self, reads: Iterable[Read]) -> None:
        """A task gets the script's changes to its modules, and else what the import there makes."""
        files = (read for read in reads if read.kind is Kind.FILE and read.status)
        ours = [read for read in files if self._is_in_project(os.fsdecode(read.name))]
        if ours and (found := self.call(_first_difference, self.cwd, ours)):
            name, is_there = found
            problem = (
                f"it differs on {self._host}" if is_there else f"{self._host} has no such file"
            )
            raise UsageError(
                f"Your modules read {name} as they are imported, and {problem}. Tasks would get "
                f"other values than you have here. {self._how_to_copy(name)} Or read it inside the "
                "function, or give its package in upload_files."
            )

    def _is_in_project(self, name: str) -> bool:
        if Path(name).is_absolute():
            return False
        return self.counterpart(str(Path.cwd() / name)) == self.absolute(name)

    def check_not_left_behind(self, path: str) -> None:
        if os.path.isfile(path) and not self.exists(path):  # noqa: PTH113  Never raises.
            name = os.path.normpath(path)
            raise UsageError(f"{name} is here, and not on {self._host}. {self._how_to_copy(name)}")

    def _how_to_copy(self, name: str) -> str:
        return f"Copy it with `{shlex.join(['scp', name, f'{self._host}:{self.absolute(name)}'])}`."

    def note_variables(self, names: Iterable[str]) -> None:
        ours = {name for name in names if name in os.environ and is_compared(name)}
        for name in sorted(ours - self._told_of - self.login_environment.variables.keys()):
            self._told_of.add(name)
            say(
                f"${name} is set only on this machine, and tasks get the variables of "
                f"{self._host}. To pass it on, use env, or --env {name}=..."
            )

    def note_copies(self, folders: Mapping[Path, Path]) -> None:
        self._counterparts = {**folders, **self._counterparts}

    def counterpart(self, path: str) -> str:
        for ours, theirs in self._counterparts.items():
            if f"{path}/".startswith(f"{ours}/"):
                return f"{theirs}{path.removeprefix(str(ours))}"
        return path

    def prefetch(self, calls: Iterable[CallFiles]) -> None:
        calls = filter(any, calls)
        while some := list(itertools.islice(calls, _CALLS_AT_ONCE)):
            self.answers |= self.call(_look_at, self.cwd, some)


def _first_difference(folder: str, files: list[Read]) -> tuple[str, bool] | None:
    """The name of one that is not as it was read, and whether it is there at all."""
    for read in files:
        name = os.fsdecode(read.name)
        if not (status := reads.status_of(path := str(Path(folder, name)), is_fresh=True)):
            return name, False
        if _LIBRARY.search(name):  # Each machine has its own build.
            continue
        assert read.status
        if status[0] != read.status[0] or (
            read.value and reads.content(Kind.FILE, path, status) != read.value
        ):
            return name, True
    return None


def _look_at(folder: str, calls: list[CallFiles]) -> Answers:
    """The answers to what a client is going to ask about the files of these calls."""
    site = _CachedSite(folder)
    tree = FileTree(site)
    for inputs, outputs in calls:
        paths = [each.path for each in inputs]
        for each in filter(None, (each.pattern for each in inputs)):
            paths += tree.matches(each)
        for path in (*paths, *outputs):
            site.exists(path)
            site.is_absent(path)
        for path in filter(site.exists, paths):
            with suppress(OSError):  # The client asks again, and then reports it.
                site.stamp([path])
    return site.answers
