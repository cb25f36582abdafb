"""The cluster, as the tasks of a remote run find it."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdispatch.client.remote.packages import RemotePackages
from hpcdispatch.tasks.code.installation import Installation
from hpcdispatch.tasks.code.modules import OwnModules, own_import_path
from hpcdispatch.tasks.params.patterns import FileTree
from hpcdispatch.tasks.site import CallFiles, P, Site, T
from hpcdispatch.tasks.variables import Environment

Answers = dict[tuple[Callable[[str], Any], str], Any]
_CALLS_AT_ONCE = 2000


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
        self._call, self._packages = call, RemotePackages(call, host)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        value: T = self._call(function, *args, **kwargs)
        return value

    @cached_property
    def _environment(self) -> Environment:
        return self.call(Environment.current)

    def environment(self) -> Environment:
        return self._environment._replace(argv=[*sys.argv])

    def installation(self, names: Collection[str], own: OwnModules) -> Installation:
        path = [each and self.counterpart(each) for each in own_import_path()]
        return self._packages.installation(names, own, path)

    def counterpart(self, path: str) -> str:
        """The client's current folder stands for the one that holds the run."""
        with suppress(ValueError):
            return str(self.cwd / Path(path).relative_to(Path.cwd()))
        return path

    def prefetch(self, calls: Iterable[CallFiles]) -> None:
        calls = filter(any, calls)
        while some := list(itertools.islice(calls, _CALLS_AT_ONCE)):
            self.answers |= self.call(_look_at, self.cwd, some)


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
