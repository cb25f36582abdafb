"""Figures for `status`, kept up record by record so that a summary costs little in a large run."""

import heapq
import re
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from hpcdispatch.journal.records import Outcome

#: A failed task's name and outcome.
Failure = tuple[str, Outcome]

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


class SimilarFailures(msgspec.Struct, array_like=True):
    """The failed tasks of one name whose errors are alike."""

    count: int = 0
    #: Their numbers, four bytes each, among those of tasks that have left since.
    numbers: bytearray = msgspec.field(default_factory=bytearray)
    #: The number, error and id of the first of them, once that has been looked up.
    example: tuple[int, str, str] | None = None


class Failures:
    """Failed tasks, grouped by what their errors have in common."""

    def __init__(self, failure_of: Callable[[int], Failure | None]) -> None:
        """`failure_of` takes a task's number, and tells of the task if it stands as failed."""
        self.kinds: dict[tuple[str, str], SimilarFailures] = {}
        self._failure_of = failure_of

    def _kind_of(self, number: int) -> tuple[str, str]:
        failure = self._failure_of(number)
        return (failure[0], gist_of(failure[1].error or "")) if failure else ("", "")

    def add(self, number: int) -> None:
        kind = self.kinds.setdefault(self._kind_of(number), SimilarFailures())
        kind.count += 1
        kind.numbers += number.to_bytes(4, "little")

    def remove(self, number: int) -> None:
        """To be called while the task still stands as failed."""
        kind = self.kinds[name_and_gist := self._kind_of(number)]
        kind.count -= 1
        if not kind.count:
            del self.kinds[name_and_gist]
        elif kind.example and kind.example[0] == number:
            kind.example = None

    def largest(self) -> list[FailureGroup]:
        kinds = heapq.nlargest(_GROUPS_KEPT, self.kinds.items(), key=lambda item: item[1].count)
        return [self._group(*item) for item in kinds]

    def _group(self, name_and_gist: tuple[str, str], kind: SimilarFailures) -> FailureGroup:
        while not kind.example:
            number = int.from_bytes(kind.numbers[:4], "little")
            if (failure := self._failure_of(number)) and self._kind_of(number) == name_and_gist:
                kind.example = number, failure[1].error or "", failure[1].attempt.key.hex()
            else:
                del kind.numbers[:4]
        return FailureGroup(name_and_gist[0], kind.count, *kind.example[1:])


class Throughput:
    """The rate of tasks, measured from their starts so that long ones make no burst at the end."""

    _PAUSE = 60

    def __init__(self) -> None:
        #: The start, end and size of each of the last groups of outcomes.
        self.samples: deque[tuple[float, float, int]] = deque(maxlen=500)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        first, last = outcomes[0], outcomes[-1]
        if first.started and last.started:
            if self.samples and first.started > self.samples[-1][1] + self._PAUSE:
                self.samples.clear()
            self.samples.append((first.started, last.started + (last.seconds or 0), len(outcomes)))

    @property
    def rate(self) -> float | None:
        if not self.samples:
            return None
        starts, ends, counts = zip(*self.samples, strict=True)
        seconds: float = max(ends) - min(starts)
        return sum(counts) / seconds if seconds > 0 else None
