"""The variables with which a stored task runs again, for `resume` and `debug`.

A submitter's variables are deleted once its tasks are done. Ours then stand in for them, and are
compared with the digests of those that the tasks read or that their code names.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from hpcdispatch.client.connection import Connection
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import BadBlobError
from hpcdispatch.journal.records import Blob, Code, Stored, Submission, place_of
from hpcdispatch.journal.task import Tasks
from hpcdispatch.tasks.reads import Kind, decode_reads, variable_value
from hpcdispatch.tasks.variables import Environment, is_compared

_PARTS = ("function", "modules", "initializer", "module_state", "later_state")


def check_stored(connection: Connection, submission: Submission, *more: Stored | None) -> None:
    """Its files may be purged, and code with a secret is deleted with the variables."""
    for value in (*(getattr(submission.code, part) for part in _PARTS), *more):
        path = connection.directory.file_of(value) if isinstance(value, Blob) else None
        if path and connection.site.is_absent(str(path)):
            raise UsageError(
                f"The tasks of {submission.name} cannot be resumed, since {path} is gone. Submit "
                "the same work again; its finished results are reused, unless it has --force."
            )


def stored_environment(connection: Connection, code: Code) -> Environment | None:
    """The submitter's own, while the run has it."""
    with suppress(BadBlobError):
        if code.environment:
            base, changes = Environment.load(connection.blobs.fetch(code.environment)), None
            if code.environment_changes:
                changes = Environment.load(connection.blobs.fetch(code.environment_changes), base)
            return changes or base
    return None


def stand_in_for(connection: Connection, code: Code) -> Environment:
    argv = list(map(os.fsdecode, code.argv or [b""]))
    return connection.site.environment()._replace(argv=argv)


def differences(connection: Connection, submission: Submission, tasks: Tasks) -> list[str]:
    """Where the stand-in is known to differ for those of the tasks that have this submission."""
    seen, id_ = set(submission.variables.items()), submission.id
    with_reads = tasks.with_facts(lambda facts: facts.has_reads and facts.submission == id_)
    for part in _distinct(part for task in with_reads for part in task.reads or ()):
        with suppress(BadBlobError):
            reads = decode_reads(connection.blobs.fetch(part)).seen
            seen |= {
                (os.fsdecode(r.name), r.value or b"") for r in reads if r.kind is Kind.VARIABLE
            }
    ours = connection.site.environment().variables
    names = {n for n, value in seen if is_compared(n) and variable_value(ours.get(n)) != value}
    names.update(name for name in submission.code.credentials if name not in ours)
    lacks_argv = submission.code.environment and submission.code.argv is None
    return [f"${name}" for name in sorted(names)] + ["sys.argv"] * bool(lacks_argv)


def _distinct(parts: Iterable[Stored]) -> Iterable[Stored]:
    return {place_of(part): part for part in parts}.values()


def with_own_environment(connection: Connection, old: Submission, tasks: Tasks) -> Submission:
    """A copy whose private parts lie in our own file, where they last until its tasks are done."""
    code, fetch, store = old.code, connection.blobs.fetch, connection.store_private
    changes: dict[str, Blob | None] = {}
    if not stored_environment(connection, code):
        if differing := differences(connection, old, tasks):
            raise UsageError(
                f"The variables with which {old.name} was submitted are no longer stored, and "
                f"yours differ in {', '.join(differing)}. Set them as they were, or submit again."
            )
        code = replace(code, environment=None, environment_changes=None)
        changes["environment"] = store(stand_in_for(connection, code).dump())
    for part in (*_PARTS, "environment", "environment_changes"):
        if isinstance(value := getattr(code, part), Blob) and value.span:
            changes[part] = store(bytes(fetch(value)))
    return replace(old, code=replace(code, **changes))
