"""A job that the user submitted themselves, from the text of `hpcdispatch script`."""

from __future__ import annotations

import msgspec

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.files import JournalWriter
from hpcdispatch.journal.records import Asked, Departed, Job, JobState, Pool
from hpcdispatch.journal.replay import Replay
from hpcdispatch.runner.allocation import Allocation


def register_job(directory: RunDirectory, allocation: Allocation) -> None:
    """Act as the client that asks for the work, and make this job's text that of all later ones."""
    replay = Replay(directory)
    replay.read_clients()
    if (asked := replay.state.asked) is None:
        raise UsageError(f"{directory} has no tasks. Store some with `hpcdispatch script`.")
    script = directory.job(allocation.job).script.read_text(errors="replace")
    pool = asked.pools[0]
    if script.strip() != pool.script.strip():
        pool = msgspec.structs.replace(pool, id=Pool.id_of(script), script=script, is_edited=True)
    journal = JournalWriter(directory.clients[directory.clients.claim_next()] / "journal")
    job = Job(allocation.job, pool.id, allocation.job_id, JobState.RUNNING)
    journal.append(Asked(asked.settings, [pool]), job, Departed())
    journal.sync()
    journal.close()
