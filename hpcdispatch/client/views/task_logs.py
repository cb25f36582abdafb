"""Printing single tasks: their attempts, their own output while they run, and how they ended."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.entries import status_of
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.client.views.terminal import printable, short_text
from hpcdispatch.journal.live import Printed, printed_to
from hpcdispatch.journal.records import Key, Outcome, Verdict
from hpcdispatch.journal.task import OPEN, Status, Task

_PIECES_REMEMBERED = 100


class TaskLogs:
    """Each call of `print` prints only what is new of the task."""

    def __init__(
        self,
        connection: Connection,
        echo: Callable[[str], object],
        heading_style: Callable[[str], str] = str,
    ) -> None:
        self._echo, self._heading_style = echo, heading_style
        self._connection, self._state = connection, connection.state
        self._outcomes = Outcomes(connection)
        #: Each task's round, count of past attempts and status, as last printed.
        self.printed: dict[Key, tuple[int, int, str]] = {}
        self._heading: str | None = None
        #: Of each running attempt, how many bytes of each source were printed, and the last lines.
        self._lengths: defaultdict[Key, Counter[str]] = defaultdict(Counter)
        self._lines: defaultdict[Key, list[str]] = defaultdict(list)
        self._is_mid_line = False

    def print_heading(self, heading: str) -> None:
        if heading != self._heading:
            self._heading = heading
            self._end_line()
            self._echo(self._heading_style(printable(f"== {heading}")) + "\n")

    def _end_line(self) -> None:
        if self._is_mid_line:
            self._is_mid_line = False
            self._echo("\n")

    def print(self, task: Task) -> None:
        past, earlier = task.past_attempts, self.printed.get(task.key)
        now = self.printed[task.key] = task.round, len(past), status_of(task)
        if now != earlier:
            self._print_news(task, past[earlier[1] :] if earlier and earlier[0] == now[0] else past)
        if job := self._state.table.running.get(task.key):
            self._print_live(task, job)

    def _print_news(self, task: Task, attempts: list[Outcome]) -> None:
        self.print_heading(self._heading_of(task))
        lines, last = list(map(_describe_attempt, attempts)), task.last_attempt
        is_running = task.key in self._state.table.running
        if last and not is_running:
            lines.append(
                self._unseen(task.key, self._outcomes.output(task) or self._last_seen(task))
            )
        if attempts or not is_running:
            self._lengths.pop(task.key, None)
        if task.status is not Status.DONE and (progress := self._outcomes.progress(task)):
            lines.insert(0, f"progress: {short_text(progress)}")
        if task.outcome and task.status is Status.FAILED:
            lines.append(task.outcome.traceback or task.outcome.error or "")
            job = self._state.jobs.get(task.job or "")
            if job and task.outcome.verdict is not Verdict.RAISED:
                lines.append(f"Its job's log: hpcdispatch logs {self._connection} --job {job.id}")
        for line in filter(None, lines):
            self._echo(printable(line.rstrip()) + "\n")

    def _last_seen(self, task: Task) -> str:
        """The output of an attempt that ended with its job."""
        if not (task.job and task.last_attempt) or task.last_attempt.started:
            return ""
        return "".join(p.text() for p in self._connection.live.printed(task.job, task.key).values())

    def _unseen(self, key: Key, output: str) -> str:
        """An outcome has the end of the output again, in which there may be some more lines."""
        if not (seen := Counter("".join(self._lines.pop(key, [])).splitlines())):
            return output
        lines = output.splitlines()
        if lines and lines[0].startswith("[hpcdispatch: "):  # Then the next is only part of a line.
            lines = lines[2:]
        unseen = []
        for line in lines:
            seen[line] -= 1
            unseen += [line] if seen[line] < 0 else []
        return "\n".join(unseen)

    def _print_live(self, task: Task, job: str) -> None:
        for rank, printed in self._connection.live.printed(job, task.key).items():
            of_rank = f", rank {rank}" if rank else ""
            self._print_more(task, of_rank, printed)
            for file in printed.files:
                in_file = self._connection.location.call(printed_to, file)
                self._print_more(task, f"{of_rank}, in {os.fsdecode(file)}", in_file)

    def _print_more(self, task: Task, source: str, printed: Printed) -> None:
        lengths = self._lengths[task.key]
        if text := printed.text(after=lengths[source] if printed.length >= lengths[source] else 0):
            self.print_heading(self._heading_of(task) + source)
            self._echo(printable(text.replace("\r\n", "\n").replace("\r", "\n")))
            self._is_mid_line = not text.endswith(("\n", "\r"))
            self._lines[task.key].append(text)
            del self._lines[task.key][:-_PIECES_REMEMBERED]
        lengths[source] = printed.length

    def _heading_of(self, task: Task) -> str:
        params = ", ".join(f"{name}={value!r:.200}" for name, value in self._params(task).items())
        job = self._state.jobs.get(self._state.table.running.get(task.key) or task.job or "")
        return (
            f"task {task.key.hex()}: {self._state.submissions[task.submission].name}({params}), "
            + (f"{status_of(task)} in job {job.id}" if job else status_of(task))
            + (f" on {task.host}" if task.host and task.status is not OPEN else "")
        )

    def _params(self, task: Task) -> dict[str, Any]:
        with suppress(Exception):
            return self._outcomes.params(task)
        return {}


def _describe_attempt(outcome: Outcome) -> str:
    where = f" on {outcome.host}" if outcome.host else ""
    return f"attempt {outcome.attempt.number}{where}: {outcome.verdict.value} {outcome.error or ''}"
