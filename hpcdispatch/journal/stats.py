"""Figures for `status`, kept up record by record so that a summary costs little in a large run."""

import heapq
import re
from collections import deque
from collections.abc import Sequence

import msgspec

from hpcdispatch.journal.records import Key, Outcome

_GROUPS_KEPT = 20
#: Commands, quoted values, paths and whatever has a digit, apart from an exit code or a signal.
_PARTICULARS = re.compile(r"""(exit code \d+|signal \d+)|`.*`|'[^']*'|"[^"]*"|(?<!\S)\S*[\d/]\S*""")


def gist_of(error: str) -> str:
    """What errors that are alike have in common."""
    first, _, rest = error.partition("\n")
    if first.startswith("CommandError"):  # Only its last words tell what went wrong.
        first = first[:400] + " " + rest.rpartition("\n")[2]
    return _PARTICULARS.sub(lambda found: found[1] or "", first[:600])


class FailureGroup(msgspec.Struct):
    name: str
    count: int
    #: One of them, and its id.
    error: str
    task: str


class Failures:
    """Failed tasks, grouped by what their errors have in common."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], dict[Key, str]] = {}
        self._kinds: dict[Key, tuple[str, str]] = {}

    def add(self, name: str, outcome: Outcome) -> None:
        error, key = outcome.error or "", outcome.attempt.key
        kind = self._kinds[key] = name, gist_of(error)
        self._groups.setdefault(kind, {})[key] = error

    def remove(self, key: Key) -> None:
        kind = self._kinds.pop(key)
        del self._groups[kind][key]
        if not self._groups[kind]:
            del self._groups[kind]

    def largest(self) -> list[FailureGroup]:
        groups = heapq.nlargest(_GROUPS_KEPT, self._groups.items(), key=lambda item: len(item[1]))
        return [_group(name, errors) for (name, _), errors in groups]


def _group(name: str, errors: dict[Key, str]) -> FailureGroup:
    key, error = next(iter(errors.items()))
    return FailureGroup(name, len(errors), error, key.hex())


class Throughput:
    """The rate of tasks, measured from their starts so that long ones make no burst at the end."""

    _PAUSE = 60

    def __init__(self) -> None:
        #: The start, end and size of each of the last groups of outcomes.
        self._samples: deque[tuple[float, float, int]] = deque(maxlen=500)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        first, last = outcomes[0], outcomes[-1]
        if first.started and last.started:
            if self._samples and first.started > self._samples[-1][1] + self._PAUSE:
                self._samples.clear()
            self._samples.append((first.started, last.started + (last.seconds or 0), len(outcomes)))

    @property
    def rate(self) -> float | None:
        if not self._samples:
            return None
        starts, ends, counts = zip(*self._samples, strict=True)
        seconds: float = max(ends) - min(starts)
        return sum(counts) / seconds if seconds > 0 else None
