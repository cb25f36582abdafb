"""What has changed of all that a stored task rests on."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.submit.task_order import is_command
from hpcdispatch.journal.directory import BadBlobError
from hpcdispatch.journal.records import (
    Key,
    Pool,
    Stored,
    Submission,
    SubmissionId,
    Verdict,
    place_of,
)
from hpcdispatch.journal.task import DONE, OPEN, Facts, Task, Tasks
from hpcdispatch.tasks.code.fingerprint import Fingerprint, differences
from hpcdispatch.tasks.inputs.checker import Change, OwnFiles, ReadChecker
from hpcdispatch.tasks.reads import Kind, Read, Reads, decode_reads
from hpcdispatch.tasks.variables import is_credential

#: For each file, the task of each client that wrote it, or None if several did.
Writers = dict[bytes, dict[int, Task | None]]
_MAX_AHEAD = 2000


class ChangeFinder:
    """Compares stored tasks with the code, files and variables of today."""

    def __init__(self, connection: Connection, pools: Callable[[], list[Pool]]) -> None:
        """`pools` gives those that this client asks for."""
        self._connection, self._state, self._pools = connection, connection.state, pools
        self._site, self.attempts = connection.site, connection.attempts()
        self._fingerprints: dict[bytes, Fingerprint] = {}
        self._of_code: dict[tuple[bytes, bytes], list[str]] = {}
        self._writers: dict[tuple[bytes, int], Writers] = {}
        self._own_files: dict[object, OwnFiles] = {}
        self._written_in_part: dict[object, list[bytes]] = {}
        self.clear_cache()

    def clear_cache(self, *, looks_ahead: bool = False) -> None:
        """Forget what was seen of the files. Between calls, each is checked once. If it
        `looks_ahead`, a task's reads are checked together with those of the tasks after it."""
        self._checker: ReadChecker | None = None
        self._ahead = int(looks_ahead)
        self._of_facts: dict[object, bool] = {}
        self._of_reads: dict[object, list[Change]] = {}
        self._of_options: dict[tuple[SubmissionId, int, str | None], list[Change]] = {}

    def add_fingerprint(self, new: Submission, fingerprint: Fingerprint) -> None:
        self._fingerprints[new.code_id] = fingerprint

    def in_code(self, old: Submission, new: Submission) -> list[str]:
        """The names of what differs."""
        if old.code_id == new.code_id:
            return []
        if (pair := (old.code_id, new.code_id)) not in self._of_code:
            self._of_code[pair] = self._compare_code(old, new)
        return self._of_code[pair]

    def _compare_code(self, old: Submission, new: Submission) -> list[str]:
        fingerprint = self._fingerprints[new.code_id]
        if old.code.python != new.code.python and (old.fingerprint or new.fingerprint):
            was, now = old.code.python, new.code.python
            return [f"Python went from {was} to {now}, so it cannot be compared"]
        if not old.versions:
            return fingerprint.format_1_differences(old.fingerprint)
        packages = sorted(old.versions.keys() & new.versions.keys() - {"Python"})
        return differences(old.fingerprint, new.fingerprint, fingerprint.caveats) + [
            f"the package {name} (from {old.versions[name]} to {new.versions[name]})"
            for name in packages
            if old.versions[name] != new.versions[name]
        ]

    def in_inputs(self, task: Task, new: Submission) -> list[Change]:
        """The changes in its options, its job's setup, and the files and variables that it read."""
        facts, is_done = task.facts, task.status is DONE
        job = task.job if is_done else self._state.table.running.get(task.key, task.job)
        if (found := self._of_options.get(place := (facts.submission, id(new), job))) is None:
            old = self._state.submissions[task.submission]
            found = self._of_options[place] = [*_in_options(old, new), *self._in_setup(job)]
        if is_done and not (facts.has_reads or facts.has_history or facts.round):
            return found
        old = self._state.submissions[task.submission]
        has_result = task.outcome and task.outcome.verdict is Verdict.DONE
        parts = [*(task.reads or ())] if has_result else []
        parts += self.attempts.reads(task)
        if self._ahead and not all(_place(part, old) in self._of_reads for part in parts):
            self._look_ahead(task, parts, old)
        found = [*found, *(change for part in parts for change in self._in(part, old))]
        if task.status is OPEN and self.attempts.is_held(task):  # It may yet read these.
            found += (
                Change.of(f"the variable {name}", value, new.variables[name])
                for name, value in old.variables.items()
                if new.variables.get(name, value) != value
            )
        if task.status is OPEN and task.key in self._state.table.children:
            found += self._in_running_descendants(task)
        for path in self.being_remade(task):
            what = f"the file {self._site.relative(path)} (a task is to make it again)"
            found.append(Change.of(what, task.key, path))
        return [*found, *self._overwritten(task, old)]

    def _in_running_descendants(self, task: Task) -> Iterator[Change]:
        """The changes in the files that they have read, which it takes over only as they end."""
        for other in self.attempts.held():
            theirs = self._state.submissions.get(other.submission)
            if theirs and task.key in theirs.ancestors:
                origin = theirs.code.directory
                checker = ReadChecker(origin, str(self._connection.directory.path))
                seen = (r for part in self.attempts.reads(other) for r in self._decode(part).seen)
                files = [read for read in seen if read.kind in (Kind.FILE, Kind.CODE)]
                yield from self._site.call(checker.changes_in, [files], origin, {})[0]

    def is_none_for(self, facts: Facts, new: Submission) -> bool:
        """Whether nothing has changed for any finished task with these facts, whatever its job."""
        if (place := (facts, id(new), len(self._state.pools))) not in self._of_facts:
            old = self._state.submissions[facts.submission]
            is_plain = not (facts.has_reads or facts.has_history or facts.round)
            setups = map(self._in_setup_of, self._state.pools.values())
            changes = itertools.chain(_in_options(old, new), *setups)
            self._of_facts[place] = is_plain and old.code_id == new.code_id and not any(changes)
        return self._of_facts[place]

    def in_orphan(self, task: Task, new: Submission) -> list[Change]:
        """The changes in what a task read whose own submission is lost."""
        return [change for part in task.reads or () for change in self._in(part, new)]

    def _overwritten(self, task: Task, old: Submission) -> Iterator[Change]:
        """Its files that another command has overwritten, such as a correction that was undone."""
        if not (task.reads and is_command(old)) or old.id[0] == max(self._state.clients):
            return
        lineage = self._state.lineages[old.lineage]
        if (writers := self._writers.get(place := (old.lineage, len(lineage)))) is None:
            writers = self._writers[place] = self._written_by(lineage)
        for name in sorted(filter(writers.__contains__, self._written_in(task.reads))):
            by_client = writers[name]
            # A file that several tasks of one client write, such as a log, is nobody's own.
            if all(by_client.values()) and (last := by_client[max(by_client)]):
                newer = self._state.submissions[last.submission]
                if newer.id[0] > old.id[0] and _may_correct(newer, old):
                    what = f"the file {os.fsdecode(name)} (another command has overwritten it)"
                    yield Change.of(what, task.key, last.key)

    def being_remade(self, task: Task) -> dict[str, Key]:
        """The files that it has read, each with the unfinished task that lists it as an output."""
        if not (self._state.table.totals[OPEN] and task.reads and self._state.table.links.makers):
            return {}
        submission = self._state.submissions[task.submission]
        directory, ancestors = submission.code.directory, submission.ancestors
        seen = (read for part in task.reads for read in self._decode(part).seen)
        paths = (os.path.join(directory, os.fsdecode(r.name)) for r in seen if r.kind is Kind.FILE)  # noqa: PTH118
        newest = self._state.table.newest_maker
        found = {path: m.key for path in paths if (m := newest(path)) and m.status is OPEN}
        later = self._state.table.links.with_dependants([task.key]) if found else ()
        return {
            path: key for path, key in found.items() if key not in later and key not in ancestors
        }

    def _in_setup(self, job: str | None) -> Iterator[Change]:
        record = self._state.jobs.get(job or "")
        pool = record and self._state.pools.get(record.pool)
        return self._in_setup_of(pool) if pool else iter(())

    def _in_setup_of(self, old: Pool) -> Iterator[Change]:
        was = _setup_of(old)
        setups = map(_setup_of, self._pools())
        candidates = [{name: now.get(name, was[name]) for name in was} for now in setups]
        if candidates and was not in candidates:
            for name in was:
                if any(each[name] != was[name] for each in candidates):
                    yield Change.of(name, was[name], [each[name] for each in candidates])

    def _in(self, part: Stored, old: Submission) -> list[Change]:
        if _place(part, old) not in self._of_reads:
            self._check([part], old)
        return self._of_reads[_place(part, old)]

    def _look_ahead(self, task: Task, parts: list[Stored], old: Submission) -> None:
        """A rerun meets tasks in their order. Each look goes twice as far as the last."""
        table, self._ahead = self._state.table, min(2 * self._ahead, _MAX_AHEAD)
        numbers = range(task.number, min(task.number + self._ahead, len(table.statuses)))
        ids = {e.id for e in self._siblings(old) if e.code.directory == old.code.directory}
        alike = Tasks(table, numbers).with_facts(lambda f: f.has_reads and f.submission in ids)
        self._check([*parts, *(part for each in alike for part in each.reads or ())], old)

    def _check(self, parts: list[Stored], old: Submission) -> None:
        """Compare these records of reads, all from submissions like that, with the site."""
        seen: dict[object, list[Read]] = {}
        for part in parts:
            if (place := _place(part, old)) not in self._of_reads and place not in seen:
                try:
                    seen[place] = decode_reads(self._connection.blobs.fetch(part)).seen
                except BadBlobError:
                    what = "what it read (the record of that is damaged)"
                    self._of_reads[place] = [Change.of(what, place, None)]
        if self._checker is None:
            self._checker = ReadChecker(self._site.cwd, str(self._connection.directory.path))
        check, lists, origin = self._checker.changes_in, [*seen.values()], old.code.directory
        found = self._site.call(check, lists, origin, {})
        if any(found) and (own := self._own_files_of(old)):
            found = self._site.call(check, lists, origin, own)
        self._of_reads.update(zip(seen, found, strict=True))

    def _decode(self, part: Stored) -> Reads:
        try:
            return decode_reads(self._connection.blobs.fetch(part))
        except BadBlobError:
            return Reads()

    def _written_in(self, parts: list[Stored]) -> set[bytes]:
        for part in parts:
            if place_of(part) not in self._written_in_part:
                self._written_in_part[place_of(part)] = self._decode(part).written
        return {name for part in parts for name in self._written_in_part[place_of(part)]}

    def _siblings(self, old: Submission) -> list[Submission]:
        family = _family(old)
        return [each for each in self._state.lineages[old.lineage] if _family(each) == family]

    def _own_files_of(self, old: Submission) -> OwnFiles:
        if (family := _family(old)) not in self._own_files:
            writers = self._written_by(self._siblings(old)).items()
            self._own_files[family] = {name: not all(each.values()) for name, each in writers}
        return self._own_files[family]

    def _written_by(self, submissions: Iterable[Submission]) -> Writers:
        ids = {each.id for each in submissions}
        writers: Writers = {}
        for task in self._state.table.select(where=lambda f: f.has_reads and f.submission in ids):
            for name in self._written_in(task.reads or []):
                by_client, client = writers.setdefault(name, {}), task.submission[0]
                by_client[client] = None if client in by_client else task
        return writers


def _family(old: Submission) -> object:
    """What the tasks of one function or command share. Commands of one name may be two stages."""
    if not is_command(old):
        return old.lineage
    return old.lineage, old.traits.get("command") or old.origin_client


def _place(part: Stored, old: Submission) -> object:
    return old.code.directory, _family(old), place_of(part)


def _may_correct(new: Submission, old: Submission) -> bool:
    text = old.traits.get("command")
    is_other = text is None or text != new.traits.get("command")
    return is_other and new.code.directory == old.code.directory


def _in_options(old: Submission, new: Submission) -> Iterator[Change]:
    was, now = (_compared(each.options.get("env", {})) for each in (old, new))
    if was != now:
        yield Change.of("the tasks' `env`", was, now)
    if old.options.get("ranks") != new.options.get("ranks"):
        yield Change.of("`ranks`", old.options.get("ranks"), new.options.get("ranks"))


def _compared(env: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(item for item in env.items() if not is_credential(item[0]))


def _setup_of(pool: Pool) -> dict[str, Any]:
    lines = "\n".join(pool.options.get("setup", ())).splitlines()
    bare = (re.sub(r"(^|\s)#[^'\"]*$|^\s*#.*", "", line).strip() for line in lines)
    setup = [line for line in bare if line and not _sets_credential(line)]
    return {
        "the jobs' `setup`": setup,
        "the jobs' `env`": _compared(pool.options.get("env", {})),
        **{f"the file {name} of `setup`": each for name, each in pool.setup_files.items()},
        **{f"the variable {name} of `setup`": each for name, each in pool.setup_variables.items()},
    }


def _sets_credential(line: str) -> bool:
    found = re.fullmatch(r"(?:export )?(\w+)=[^;&]*", line)
    return bool(found and is_credential(found[1]))
