"""What the job policy asks of a queue. Each errand is answered later, by a call to the roster."""

from dataclasses import dataclass

from hpcdispatch.journal.records import Job


@dataclass(frozen=True)
class Submit:
    job: Job
    after_id: str | None


@dataclass(frozen=True)
class Find:
    job: Job


@dataclass(frozen=True)
class Poll:
    #: All of one pool.
    jobs: list[Job]
    began: float


@dataclass(frozen=True)
class Cancel:
    jobs: list[Job]


Errand = Submit | Find | Poll | Cancel
