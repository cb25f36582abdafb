"""Reading a run directory's journals into a `RunState`, and keeping up with them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.state import RunState


class Replay:
    """Keeps a `RunState` up to date. A refresh reads only the journals that still grow."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.state = RunState()
        self._clients: dict[int, JournalReader[r.ClientRecord]] = {}
        self._leases: dict[int, JournalReader[r.ManagerRecord]] = {}
        self._complete: set[JournalReader[Any]] = set()

    def refresh(self) -> Replay:
        self.read_clients()
        self.read_managers()
        return self

    def read_clients(self) -> None:
        for number in self.directory.clients.numbers():
            if self._clients.get(number) in self._complete:
                continue
            client = self.state.clients[number]
            if number not in self._clients:
                self.read_client(number)  # To learn its process.
            # Checked before reading, so that nothing written in its last moments is missed.
            was_gone = client.process is not None and client.process.is_gone()
            reader = self.read_client(number)
            if was_gone:
                self.state.apply_client(number, r.Disconnected())
            if client.disconnected and not reader.gaps:
                self._complete.add(reader)

    def read_client(self, number: int) -> JournalReader[r.ClientRecord]:
        if number not in self._clients:
            path = self.directory.clients[number] / "journal"
            self._clients[number] = JournalReader(path, r.ClientRecord)
        for record in self._clients[number].read():
            self.state.apply_client(number, record)
        return self._clients[number]

    def take_own(self, number: int, records: Iterable[r.ClientRecord], length: int) -> None:
        """Records that this process has just written, in so many bytes, need not be read back."""
        if (reader := self._clients.get(number)) and not reader.tail:
            reader.offset += length
            for record in records:
                self.state.apply_client(number, record)
        else:
            self.read_client(number)

    def read_managers(self, own: int | None = None) -> None:
        """Read the managers' journals. A manager names its `own` lease, which it has applied."""
        numbers = self.directory.leases.numbers() if own is None else range(1, own)
        latest = own or max(numbers, default=0)
        for number in numbers:
            lease = Lease(self.directory, number)
            if number not in self._leases:
                self._leases[number] = JournalReader(lease.journal, r.ManagerRecord, offloads=True)
            if (reader := self._leases[number]) in self._complete:
                continue
            length = lease.sealed_length() if number < latest else None
            for record in reader.read(length):
                self.state.apply_manager(record)
            if length is not None and reader.offset >= length and not reader.gaps:
                self._complete.add(reader)

    def unaccepted(self) -> Iterator[r.Accepted]:
        """The successes that only their nodes' journals hold."""
        damaged = bool(self.damage())
        for job in list(self.state.jobs.values()):
            if job.settled and not damaged:
                continue
            folder = self.directory.job(job.name)
            for node in sorted(folder.listing().nodes):
                reader: JournalReader[object] = JournalReader(folder.journal(node), r.NodeRecord)
                ends = (record for record in reader.read() if isinstance(record, r.Outcome))
                outcomes = (each for each in ends if len(each.attempt.key) == r.KEY_BYTES)
                if news := [each for each in outcomes if self.state.table.is_first_success(each)]:
                    yield r.Accepted(job.name, news)

    def read_unaccepted(self) -> None:
        """Show what the next manager will accept."""
        for record in self.unaccepted():
            self.state.apply_manager(record)

    def client_lengths(self) -> dict[int, int]:
        return {number: reader.position for number, reader in self._clients.items()}

    def damage(self) -> list[str]:
        """A sentence for each stretch of a journal that cannot be read."""
        readers: list[JournalReader[Any]] = [*self._clients.values(), *self._leases.values()]
        return [describe_damage(each, *gap) for each in readers for gap in self._unreadable(each)]

    def _unreadable(self, reader: JournalReader[Any]) -> Iterator[tuple[int, int]]:
        yield from reader.gaps
        if reader.tail and (reader in self._complete or self._writer_has_ended(reader)):
            yield reader.offset, reader.position

    def _writer_has_ended(self, reader: JournalReader[Any]) -> bool:
        number = int(reader.path.parent.name)
        if reader is self._clients.get(number):
            process = self.state.clients[number].process
            return process is not None and process.is_gone()
        lease = Lease(self.directory, number)
        holder = lease.holder()
        return lease.is_superseded() or bool(holder and not holder.is_alive())


def describe_damage(reader: JournalReader[Any], start: int, end: int) -> str:
    return (
        f"{reader.path} is damaged from byte {start} to {end}. Its other records were read; "
        "submitting the same work again restores what is missing."
    )
