"""Patterns of file names: `reads/{sample}.fq` gives parameters, and `*.bam` gives inputs."""

import bisect
import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.params.literals import PARAMETER_NAME
from hpcdispatch.tasks.site import Site

_TOKEN = re.compile(rf"\{{({PARAMETER_NAME})\}}|(?<![^/])\*\*/|\[!?.[^\]/]*\]|.", re.DOTALL)


def matching_rows(pattern: str) -> list[dict[str, str]]:
    """See `hpcdispatch.files`."""
    wanted = FilePattern(pattern, site := Site())
    return wanted.rows(filter(site.exists, FileTree(site).matches(wanted.glob)))


class FilePattern:
    """A glob pattern with names in braces."""

    def __init__(self, pattern: str, site: Site) -> None:
        self.text, self._site = pattern, site
        self._wants_folders = pattern.endswith("/")
        path = os.path.normpath(site.expand_user(pattern))
        self.glob = re.sub(rf"\{{{PARAMETER_NAME}\}}", "?*", path)
        self.names = [*dict.fromkeys(filter(None, _TOKEN.findall(path)))]
        if not self.names or "{" in self.glob:
            raise UsageError(
                f"The pattern {pattern!r} needs a plain name in braces for each part that varies. "
                "Write it like 'reads/{sample}.fq', in quotes."
            )
        self._seen: set[str] = set()
        self._regex = re.compile(_TOKEN.sub(self._translate, path), re.DOTALL)

    def _translate(self, token: re.Match[str]) -> str:
        if name := token[1]:
            group, is_repeated = f"name{self.names.index(name)}", name in self._seen
            self._seen.add(name)
            return f"(?P={group})" if is_repeated else f"(?P<{group}>[^/]+)"
        if len(token[0]) > 1 and token[0].startswith("["):
            return fnmatch.translate(token[0])[:-2]  # Without its anchor.
        wildcards = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}
        return wildcards.get(token[0]) or re.escape(token[0])

    def row(self, path: str) -> dict[str, str] | None:
        if self._wants_folders and self._site.is_file(path):
            return None
        found = self._regex.fullmatch(path)
        return found and dict(zip(self.names, found.groups(), strict=True))

    def rows(self, paths: Iterable[str]) -> list[dict[str, str]]:
        """Paths that differ only where the pattern has a wildcard give one row."""
        distinct = {tuple(row.values()): row for row in filter(None, map(self.row, paths))}
        if not distinct:
            folder = self._site.cwd
            raise UsageError(f"No file matches {self.text!r} in {folder}. Check the pattern.")
        return list(distinct.values())


class FileTree:
    """The names on disk, and those of files that tasks are to make. A folder is listed once."""

    def __init__(self, site: Site, expected: Iterable[str] = ()) -> None:
        self._site = site
        self._expected: defaultdict[str, set[str]] = defaultdict(set)
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        self.expect(expected)

    def expect(self, paths: Iterable[str]) -> None:
        """Add absolute paths."""
        for path in paths:
            folder, name = os.path.split(path)
            while name and name not in self._expected[folder]:
                self._expected[folder].add(name)
                if folder in self._listings:
                    bisect.insort(self._listings[folder][0], name)
                    bisect.insort(self._listings[folder][1], name[::-1])
                folder, name = os.path.split(folder)

    def expected_under(self, folder: str) -> Iterator[str]:
        for name in sorted(self._expected.get(folder, ())):
            yield (path := os.path.join(folder, name))
            yield from self.expected_under(path)

    def matches(
        self, pattern: str, stop_at: Callable[[str], bool] = lambda path: False
    ) -> list[str]:
        """The paths that may match a glob pattern, sorted. Whether each exists is not checked.

        A folder whose absolute path passes `stop_at` is given in place of what it holds.
        """
        parts = [part for part in pattern.split("/") if part]
        parts += ["*"] if parts[-1:] == ["**"] else []
        return sorted({*self._walk("/" if pattern.startswith("/") else "", parts, stop_at)})

    def _walk(self, path: str, parts: list[str], stop_at: Callable[[str], bool]) -> Iterator[str]:
        if not parts or (path and stop_at(self._site.absolute(path))):
            yield path
        elif parts[0] == "**":
            yield from self._walk(path, parts[1:], stop_at)
            for inner in filter(self._is_folder, self._inside(path, "*")):
                yield from self._walk(inner, parts, stop_at)
        else:
            for inner in self._inside(path, parts[0]):
                yield from self._walk(inner, parts[1:], stop_at)

    def _is_folder(self, path: str) -> bool:
        is_expected = bool(self._expected.get(self._site.absolute(path)))
        return is_expected or (self._site.is_dir(path) and not self._site.is_link(path))

    def _inside(self, folder: str, pattern: str) -> list[str]:
        if not glob.has_magic(pattern):
            return [os.path.join(folder, pattern)]
        literals = re.split(r"[*?]|\[.*\]|\[", pattern)
        forwards, backwards = self._listing(self._site.absolute(folder))
        by_start, by_end = _span(forwards, literals[0]), _span(backwards, literals[-1][::-1])
        names = (
            map(forwards.__getitem__, by_start)
            if len(by_start) <= len(by_end)
            else (backwards[place][::-1] for place in by_end)
        )
        longest = max(literals, key=len)
        shown = (n for n in names if longest in n and (literals[0] or not n.startswith(".")))
        return [os.path.join(folder, name) for name in fnmatch.filter(shown, pattern)]

    def _listing(self, folder: str) -> tuple[list[str], list[str]]:
        """Its names in order, and the same spelled backwards, to be searched by either end."""
        if folder not in self._listings:
            names = {*self._expected[folder], *self._site.names_in(folder)}
            self._listings[folder] = sorted(names), sorted(name[::-1] for name in names)
        return self._listings[folder]


def _span(names: list[str], start: str) -> range:
    """The places of the sorted names that begin with this."""
    return range(bisect.bisect_left(names, start), bisect.bisect_left(names, f"{start}\U0010ffff"))
