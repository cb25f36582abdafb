"""Reading each node's journal: through the engine while the node answers, and else from disk."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from hpcdispatch.engines.base import Head
from hpcdispatch.engines.messages import WAKE, Reply, Request, exchange_interval
from hpcdispatch.journal.directory import BY_HAND
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.records import NodeRecord, Notice, SubmissionId
from hpcdispatch.journal.replay import describe_damage
from hpcdispatch.journal.state import RunState
from hpcdispatch.manager.core import messages as m
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.settings import heartbeat_period
from hpcdispatch.timers import WakeUp

_RETRY_DELAY = 0.5


@dataclass
class _Channel:
    reader: JournalReader[NodeRecord]
    #: The name of the node's engine worker, while one is attached.
    member: str | None = None
    #: What waits to be sent, the request that has not been answered, and the call that has it now.
    exchange: m.Exchange | None = None
    request: Request | None = None
    call: Future[bytes] | None = None
    called_at: float = 0
    needs_wake: bool = False
    is_woken: bool = False
    has_replied: bool = False
    sent: set[SubmissionId] = field(default_factory=set)


class NodeChannels:
    """A channel to each node: the core's exchanges go out, and the node's records come back."""

    def __init__(
        self, lease: Lease, state: RunState, jobs: Mapping[str, TrackedJob], wake: WakeUp
    ) -> None:
        self._directory, self._state, self._jobs, self._wake = lease.directory, state, jobs, wake
        self._numbers = zip(itertools.repeat(lease.number), itertools.count())
        #: Of nodes' journals, in their replies.
        self.bytes_received = 0
        self._strays: set[str] = set()
        self._channels: dict[tuple[str, str], _Channel] = {}

    def __len__(self) -> int:
        return len(self._channels)

    @property
    def has_reached_a_node(self) -> bool:
        return any(channel.has_replied for channel in self._channels.values())

    def _channel(self, job: str, index: str) -> _Channel:
        if (job, index) not in self._channels:
            path = self._directory.job(job).journal(index)
            self._channels[job, index] = _Channel(JournalReader(path, NodeRecord))
        return self._channels[job, index]

    def _is_followed(self, job: str) -> bool:
        return job in self._jobs and not self._jobs[job].is_settled

    def receive(self, head: Head | None) -> Iterator[m.Observation]:
        for key in [key for key in self._channels if not self._is_followed(key[0])]:
            reader = self._channels.pop(key).reader
            yield from (Notice(describe_damage(reader, *gap)) for gap in reader.gaps)
        attached = self._attached(head.members() if head else set())
        for key in attached:
            if key not in self._channels:
                self._channel(*key)
                yield m.NodeRecords(*key, ())
        for key, channel in self._channels.items():
            if (call := channel.call) and call.done():
                channel.call = None
                if channel.request and not (call.cancelled() or call.exception()):
                    reply = msgspec.msgpack.decode(call.result(), type=Reply)
                    self.bytes_received += len(reply.journal)
                    # The file may have been read meanwhile.
                    if (known := channel.reader.position - channel.request.offset) >= 0:
                        yield m.NodeRecords(*key, channel.reader.feed(reply.journal[known:]))
                    channel.request, channel.needs_wake, channel.has_replied = None, False, True
                    yield m.NodeReply(*key, reply)
            if channel.member != attached.get(key):
                channel.member, channel.call = attached.get(key), None

    def _attached(self, members: set[str]) -> dict[tuple[str, str], str]:
        attached = {}
        # A node whose worker was replaced may be listed twice for a moment; the newer one counts.
        for member in sorted(members, key=lambda name: int(name.rpartition("/")[2])):
            job, index, _ = member.split("/")
            if self._is_followed(job):
                attached[job, index] = member
            elif not (job in self._state.jobs or job.startswith(BY_HAND) or job in self._strays):
                self._strays.add(job)  # A superseded manager submitted it.
                self._directory.job(job).mark_cancelled()
        return attached

    def read_files(self, now: float) -> Iterator[m.Observation]:
        """Look at the jobs that do not answer: about a hundred of them a second at most."""
        silent = [j for j in self._jobs.values() if not (j.is_settled or self._answers(j, now))]
        period = max(1, len(silent) / 10) if self._state.scaled else max(0.2, len(silent) / 100)
        for job in silent:
            if now - job.looked_at >= period or job.looked_at < job.ended_at <= now:
                files = self._directory.job(job.name).listing()
                for index in sorted(files.nodes):
                    reader = self._channel(job.name, index).reader
                    yield m.NodeRecords(job.name, index, reader.read())
                    reader.tail = b""  # It may be zeros that stand for bytes yet to show.
                yield m.FolderListing(job.name, files)

    def _answers(self, job: TrackedJob, now: float) -> bool:
        return bool(job.is_live and job.nodes) and all(
            (channel := self._channels.get((job.name, index)))
            and channel.member
            and not (node.ended_at or channel.reader.gaps)
            and now - node.heard_at < 2 * self._max_wait
            for index, node in job.nodes.items()
        )

    @property
    def _max_wait(self) -> float:
        longest = max(5, 2 * exchange_interval(len(self)))
        return min(longest, heartbeat_period(self._state.settings.takeover_after))

    def put(self, request: m.Exchange | m.Wake) -> None:
        channel = self._channel(request.job, request.node)
        if isinstance(request, m.Exchange):
            channel.exchange = request
        else:
            channel.needs_wake = True

    def send(self, head: Head, now: float) -> None:
        for channel in self._channels.values():
            if not channel.member:
                continue
            if channel.exchange:
                channel.request = self._request(channel, channel.exchange)
                channel.exchange, channel.called_at = None, -_RETRY_DELAY
            if channel.call:
                if channel.needs_wake and not channel.is_woken:
                    channel.is_woken = True
                    head.call(channel.member, WAKE)
            elif channel.request and now - channel.called_at > _RETRY_DELAY:
                # What was read from disk meanwhile may be just what the network cannot carry.
                channel.request.offset = channel.reader.position
                channel.call = head.call(channel.member, msgspec.msgpack.encode(channel.request))
                channel.call.add_done_callback(lambda _: self._wake())
                channel.called_at, channel.is_woken = now, False

    def _request(self, channel: _Channel, exchange: m.Exchange) -> Request:
        unsent = {work.submission for work in exchange.work} - channel.sent
        channel.sent |= unsent
        return Request(
            number=next(self._numbers),
            offset=channel.reader.position,
            max_wait=self._max_wait if channel.has_replied else 0,
            interval=exchange_interval(len(self)),
            submissions=[self._state.submissions[id_] for id_ in unsent],
            work=exchange.work,
            drop=exchange.drop,
            dismiss=exchange.dismiss,
            time_limit=job.time_limit if (job := self._jobs.get(exchange.job)) else 0,
            warn=exchange.dismiss and self._state.is_paused,
        )
