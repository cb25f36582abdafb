"""Reading each node's journal: through the engine while the node answers, and else from disk."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from hpcdispatch.engines.base import Head
from hpcdispatch.engines.messages import WAKE, Reply, Request, exchange_interval
from hpcdispatch.journal.directory import BY_HAND, RunDirectory
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.records import NodeRecord, SubmissionId
from hpcdispatch.journal.replay import describe_damage
from hpcdispatch.manager.core.jobs.tracker import Roster, Watch
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy

_RETRY_DELAY = 0.5


@dataclass
class _Link:
    node: Node
    reader: JournalReader[NodeRecord]
    member: str | None = None
    #: The request that has not been answered, and the call that carries it now.
    request: Request | None = None
    call: Future[bytes] | None = None
    called_at: float = 0
    is_woken: bool = False
    is_dismissed: bool = False
    sent: set[SubmissionId] = field(default_factory=set)

    @property
    def has_mail(self) -> bool:
        node = self.node
        return bool(
            node.outbox
            or node.drops
            or (node.is_dismissed or node.is_written_off) > self.is_dismissed
        )


class Links:
    def __init__(
        self,
        directory: RunDirectory,
        lease: int,
        books: Books,
        tasks: TaskPolicy,
        roster: Roster,
        wake: Callable[[], None],
    ) -> None:
        self._directory = directory
        self._numbers = zip(itertools.repeat(lease), itertools.count())
        self._books, self._state, self._tasks, self._roster = books, books.state, tasks, roster
        self._strays: set[str] = set()
        self._wake = wake
        self._links: dict[tuple[str, str], _Link] = {}

    def _link(self, job: str, rank: str, now: float) -> _Link:
        if (job, rank) not in self._links:
            reader: JournalReader[NodeRecord] = JournalReader(
                self._directory.job(job).journal(rank), NodeRecord
            )
            self._links[job, rank] = _Link(self._tasks.node(job, rank, now), reader)
        return self._links[job, rank]

    def _is_followed(self, job: str) -> bool:
        return job in self._roster.watches and not self._roster.watches[job].job.settled

    def receive(self, head: Head | None, now: float) -> None:
        for key in [key for key in self._links if not self._is_followed(key[0])]:
            reader = self._links.pop(key).reader
            for gap in reader.gaps:
                self._books.tell(describe_damage(reader, *gap))
        attached = self._attached(head.members() if head else set())
        for job, rank in attached:
            self._link(job, rank, now)
        for key, link in self._links.items():
            if link.call and link.call.done():
                self._take_reply(link, link.call, now)
            if link.member != attached.get(key):
                link.member, link.call = attached.get(key), None

    def _attached(self, members: set[str]) -> dict[tuple[str, str], str]:
        attached = {}
        # A node whose worker was replaced may be listed twice for a moment; the newer one counts.
        for member in sorted(members, key=lambda name: int(name.rpartition("/")[2])):
            job, rank, _ = member.split("/")
            if self._is_followed(job):
                attached[job, rank] = member
            elif (
                job not in self._state.jobs
                and not job.startswith(BY_HAND)
                and job not in self._strays
            ):
                self._strays.add(job)  # A deposed manager submitted it.
                self._directory.job(job).mark_cancelled()
        return attached

    def _take_reply(self, link: _Link, call: Future[bytes], now: float) -> None:
        link.call = None
        if call.cancelled() or call.exception() or not link.request:
            return
        reply = msgspec.msgpack.decode(call.result(), type=Reply)
        # The file may have been read meanwhile.
        known = link.reader.position - link.request.offset
        if known >= 0:
            self._tasks.observe(link.node, link.reader.feed(reply.journal[known:]), now)
        self._tasks.observe_reply(link.node, reply, now)
        link.request = None

    def read_files(self, now: float, *, everything: bool = False) -> None:
        """Look at the jobs that do not answer: about a hundred of them a second at most."""
        silent = [
            w
            for w in self._roster.watches.values()
            if not w.job.settled and (everything or not self._answers(w, now))
        ]
        period = max(1, len(silent) / 10) if self._state.scaled else max(0.2, len(silent) / 100)
        for watch in silent:
            if (
                everything
                or now - watch.looked_at >= period
                or watch.looked_at < (watch.ended_at or 0)
            ):
                folder = self._directory.job(watch.job.name)
                files = folder.look()
                for rank in sorted(files.nodes):
                    link = self._link(watch.job.name, rank, now)
                    self._tasks.observe(link.node, link.reader.read(), now)
                    link.reader.tail = b""  # It may be zeros that stand for bytes yet to show.
                self._roster.looked(watch, files, now)

    def _answers(self, watch: Watch, now: float) -> bool:
        links = [
            self._links.get((watch.job.name, rank)) for rank in self._tasks.nodes[watch.job.name]
        ]
        quiet = 2 * self._patience
        return (
            watch.is_live
            and bool(links)
            and all(
                link
                and link.member
                and not (link.node.ended_at or link.reader.gaps)
                and now - link.node.heard_at < quiet
                for link in links
            )
        )

    @property
    def _patience(self) -> float:
        longest = max(5, 2 * exchange_interval(len(self._links)))
        return min(longest, self._state.settings.takeover_after / 6)

    def __len__(self) -> int:
        return len(self._links)

    def send(self, head: Head, now: float) -> None:
        for link in self._links.values():
            if not link.member or link.node.has_left:
                continue
            if link.call:
                if link.has_mail and not link.is_woken:
                    link.is_woken = True
                    head.call(link.member, WAKE)
            elif not link.request or now - link.called_at > _RETRY_DELAY:
                link.request = link.request or self._next_request(link)
                link.call = head.call(link.member, msgspec.msgpack.encode(link.request))
                link.call.add_done_callback(lambda _: self._wake())
                link.called_at, link.is_woken = now, False

    def _next_request(self, link: _Link) -> Request:
        node = link.node
        unsent = {work.submission for work in node.outbox} - link.sent
        link.sent |= unsent
        link.is_dismissed = node.is_dismissed or node.is_written_off
        request = Request(
            number=next(self._numbers),
            offset=link.reader.position,
            patience=self._patience if node.has_replied else 0,
            interval=exchange_interval(len(self._links)),
            submissions=[self._state.submissions[id_] for id_ in unsent],
            work=node.outbox,
            drop=node.drops,
            dismiss=link.is_dismissed,
        )
        node.outbox, node.drops = [], []
        return request
