"""The parameters that a command line names: `--params`, `--files` and `--grid`, each with each."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hpcdispatch.client.submit.run_files import RunFiles
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.grid import Point, Points, check_size
from hpcdispatch.tasks.params.axes import read_axes
from hpcdispatch.tasks.params.files import Table, read_parameters
from hpcdispatch.tasks.params.patterns import FilePattern
from hpcdispatch.tasks.placeholders import CORES, names_in


class Parameters:
    def __init__(
        self,
        given: Mapping[str, Any],
        texts: list[str],
        files: RunFiles,
        outputs_of: Callable[[Point], list[str]],
    ) -> None:
        """`texts` are all those in which placeholders are filled."""
        absolute = files.site.absolute
        verbatim, self._texts = not given["target"], texts
        self.table: Table | None = None
        self._sources: dict[str, str] = {}
        rows: list[Point] = [{}]
        if (path := given["params"]) is not None:
            self.table = read_parameters(path, verbatim=verbatim, tell=say, is_used=self.is_used)
            rows = self.table.rows
            self._claim("--params", {name for row in rows for name in row})
        axes = read_axes(given["grid"], verbatim=verbatim, tell=say)
        self._claim("--grid", axes)
        self.patterns = [FilePattern(pattern, files.site) for pattern in given["files"]]
        for pattern in self.patterns:
            self._claim(f"--files {pattern.text!r}", pattern.names)
        matches = [[*filter(pattern.row, files.matches(pattern))] for pattern in self.patterns]
        self.points = Points(self._crossed(rows, matches), axes)
        if matches:  # What this line has made before is no new file.
            made = {path for point in self.points for path in outputs_of(point)}
            matches = [[p for p in paths if absolute(p) not in made] or paths for paths in matches]
            self.points = Points(self._crossed(rows, matches), axes)
        #: The patterns that match what tasks of the run make, to be inputs.
        self.inputs = [
            pattern.text
            for pattern, paths in zip(self.patterns, matches, strict=True)
            if any(files.makers(absolute(path)) for path in paths)
        ]

    def _crossed(self, rows: list[Point], matches: list[list[str]]) -> list[Point]:
        for pattern, paths in zip(self.patterns, matches, strict=True):
            others = pattern.rows(paths)
            check_size(len(rows) * len(others), "The grid")
            rows = [{**row, **other} for row in rows for other in others]
        return rows

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    def is_used(self, name: str) -> bool:
        return bool(names_in((text for text in self._texts if name in text), [name]))

    def _claim(self, source: str, names: Iterable[str]) -> None:
        for name in names:
            if other := self._sources.get(name):
                raise UsageError(f"Both {source} and {other} give {name!r}. Drop one of them.")
            self._sources[name] = source

    def warn_of_misspellings(self) -> None:
        """Braces like {sample-idd} stay as they are, since they may be meant for the program."""
        braces = re.findall(
            r"(?<![${])\{(([^{}:]{1,100})(:%?[0-9.]+[a-z]?)?)\}", "\n".join(self._texts)
        )
        known = {name.casefold(): name for name in self.names}
        for inner, name, form in dict.fromkeys(braces):
            nearest = difflib.get_close_matches(name.casefold(), known, n=1, cutoff=0.8)
            if nearest and not names_in([f"{{{inner}}}"], [*self.names, CORES]):
                meant = f"{name}:03d" if name in self.names else known[nearest[0]] + form
                say(f"{{{inner}}} is not a placeholder. Did you mean {{{meant}}}?")
