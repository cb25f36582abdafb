"""Gangs: tasks with several `ranks`. To its node each rank is a task, and here they are joined."""

import math
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpcdispatch.journal.records import Attempt, Key, Outcome, Verdict, split_key
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.retry import CHARGED
from hpcdispatch.tasks.values import dump_list

_CONSEQUENCE = re.compile(r"Connection ?(reset|closed|Reset|Refused|Aborted)|BrokenPipe|EOFError")


@dataclass(eq=False)
class Gang:
    """The ranks of one attempt."""

    attempt: Attempt
    job: str
    size: int
    #: The node of each rank that has yet to end.
    held: dict[Key, Node] = field(default_factory=dict)
    nodes: dict[Node, None] = field(default_factory=dict)
    seen: set[Key] = field(default_factory=set)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    is_aborted: bool = False

    def add(self, key: Key, node: Node) -> None:
        if key not in self.seen:
            self.seen.add(key)
            self.held[key], self.nodes[node] = node, None
            if self.is_aborted:
                node.drop(key)

    def end(self, key: Key, outcome: Outcome | None, *, ranks_save_alone: bool) -> None:
        """End one rank. `outcome` is None if it was given back."""
        self.held.pop(key, None)
        if outcome:
            self.outcomes[split_key(key)[1]] = outcome
        spared = (Verdict.DONE, Verdict.CONTINUED) if ranks_save_alone else (Verdict.DONE,)
        if not (outcome and outcome.verdict in spared):
            self.abort()

    def abort(self) -> None:
        if not self.is_aborted:
            self.is_aborted = True
            for key, node in self.held.items():
                node.drop(key)

    def outcome(self) -> Outcome:
        """The outcome of the whole task, once no rank is held."""
        if unfinished := [x for x in self.outcomes.items() if x[1].verdict is not Verdict.DONE]:
            rank, first = min(unfinished, key=lambda item: _precedence(item[1]))
            first = replace(first, has_saved=any(o.has_saved for o in self.outcomes.values()))
            if first.verdict not in CHARGED:
                return replace(first, attempt=self.attempt)
            where = f"Rank {rank} of {self.size} was the first to fail"
            trace = first.traceback and f"{where}.\n{first.traceback}"
            error = f"{first.error} ({where})"
            return replace(first, attempt=self.attempt, error=error, traceback=trace)
        if len(self.outcomes) < self.size:
            return Outcome(self.attempt, Verdict.INTERRUPTED, error="not all its ranks could run")
        ranks = [self.outcomes[rank] for rank in range(self.size)]
        cpu_seconds = [each.cpu_seconds for each in ranks if each.cpu_seconds is not None]
        return replace(
            ranks[0],
            outline=None,
            cpu_seconds=sum(cpu_seconds) if len(cpu_seconds) == self.size else None,
            attempt=self.attempt,
            value=dump_list([outcome.value or b"" for outcome in ranks]),
            reads=[part for outcome in ranks for part in outcome.reads or ()] or None,
            seconds=max(outcome.seconds or 0 for outcome in ranks),
            peak_memory=max(outcome.peak_memory or 0 for outcome in ranks) or None,
        )


def _precedence(outcome: Outcome) -> tuple[int, float]:
    """What ends one rank makes the others fail at nearly the same moment. The cause is first."""
    if outcome.verdict not in CHARGED:
        return int(outcome.verdict is not Verdict.CONTINUED), 0
    ended = (outcome.started or math.inf) + (outcome.seconds or 0)
    if outcome.verdict is not Verdict.RAISED:
        return 2, ended - 1
    return 2, ended + bool(_CONSEQUENCE.search(outcome.error or ""))
