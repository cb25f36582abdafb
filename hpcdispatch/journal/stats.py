"""Figures for `status`, kept up record by record so that a summary costs little in a large run."""

import heapq
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from hpcdispatch.journal.records import Outcome, Verdict

#: A failed task's name and outcome.
Failure = tuple[str, Outcome]

_GROUPS_KEPT = 20
#: A shorter task's share of a core is mostly noise.
_TIMED_FROM = 0.1
_RECENT_TASKS = 20
_DONE = Verdict.DONE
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

    def largest(self, name: str | None = None) -> list[FailureGroup]:
        named = (item for item in self.kinds.items() if name in (None, item[0][0]))
        kinds = heapq.nlargest(_GROUPS_KEPT, named, key=lambda item: item[1].count)
        return [self._group(*item) for item in kinds]

    def _group(self, name_and_gist: tuple[str, str], kind: SimilarFailures) -> FailureGroup:
        while not kind.example:
            number = int.from_bytes(kind.numbers[:4], "little")
            if (failure := self._failure_of(number)) and self._kind_of(number) == name_and_gist:
                kind.example = number, failure[1].error or "", failure[1].attempt.key.hex()
            else:
                del kind.numbers[:4]
        return FailureGroup(name_and_gist[0], kind.count, *kind.example[1:])


class Usage(msgspec.Struct):
    """What the attempts of some tasks have taken."""

    #: Of all attempts that ended by themselves.
    core_seconds: float = 0
    verdicts: set[Verdict] = msgspec.field(default_factory=set)
    #: The rest is of successes only. `recent` is about the mean time of the last few.
    done: int = 0
    seconds: float = 0
    recent: float = 0
    longest: float = 0
    peak_memory: int = 0
    #: The most cores that one kept busy, on average over its time.
    busy_cores: float = 0
    #: Whether all their processes were measured, as those of job steps are not.
    has_whole_tree: bool = True

    def add(self, outcomes: list[Outcome], cores: int) -> None:
        self.core_seconds += cores * sum(
            [(each.seconds or 0) - (each.lent_seconds or 0) for each in outcomes]
        )
        self.verdicts.update([each.verdict for each in outcomes if each.verdict is not _DONE])
        if not (times := [each.seconds or 0 for each in outcomes if each.verdict is _DONE]):
            return
        self.done += len(times)
        self.seconds += (seconds := sum(times))
        weight = len(times) / max(len(times), min(self.done, _RECENT_TASKS))
        self.recent += weight * (seconds / len(times) - self.recent)
        self.longest = max(self.longest, longest := max(times))
        for each in outcomes if longest >= _TIMED_FROM else ():
            if each.verdict is _DONE and each.seconds and each.seconds >= _TIMED_FROM:
                self.peak_memory = max(self.peak_memory, each.peak_memory or 0)
                self.busy_cores = max(self.busy_cores, (each.cpu_seconds or 0) / each.seconds)
                self.has_whole_tree &= each.cpu_seconds is not None

    @classmethod
    def total(cls, parts: Sequence["Usage"]) -> "Usage":
        def most(field: str) -> Any:
            return max((getattr(each, field) for each in parts), default=0)

        return cls(
            core_seconds=sum(each.core_seconds for each in parts),
            verdicts={verdict for each in parts for verdict in each.verdicts},
            has_whole_tree=all(each.has_whole_tree for each in parts),
            done=sum(each.done for each in parts),
            seconds=sum(each.seconds for each in parts),
            **{field: most(field) for field in ("recent", "longest", "peak_memory", "busy_cores")},
        )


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
