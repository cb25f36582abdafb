"""A simulated run's journals and snapshot as real files, and harm to the caches of any run."""

from contextlib import suppress

from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import FrameReader, JournalWriter
from hpcdispatch.journal.replay import Replay


def harm(path, chance, older=b""):
    """Delete the file, cut it short, change a byte of it, or put an older one in its place."""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
        place = chance.randrange(len(data) + 1)
        flipped = bytes(byte ^ 1 << chance.randrange(8) for byte in data[place : place + 1])
        versions = [None, data[:place], data[:place] + flipped + data[place + 1 :], older]
        if (harmed := chance.choice(versions)) is None:
            path.unlink()
        else:
            path.write_bytes(harmed)


class StoredRun:
    def __init__(self, path, chance):
        self.directory, self._chance = RunDirectory(path).create(), chance
        folders = self.directory.clients, self.directory.leases
        self.client, self.manager = (JournalWriter(f[f.claim_next()] / "journal") for f in folders)
        self._written = FrameReader(self.manager.path, r.ManagerRecord)
        self._client_records, self._snapshots = 0, [b""]

    def open(self, client_journal):
        """The state for a new manager."""
        self.client.append(*client_journal[self._client_records :])
        self._client_records = len(client_journal)
        self._replay = Replay(self.directory).refresh()
        return self._replay.state

    def commit(self, records):
        for frame in self._written.skip(records, self.manager.append(*records)):
            self._replay.state.table.endings.place(frame)
        if records and self._chance.random() < 0.3:
            self._replay.save_snapshot()
            self._snapshots.append(self.directory.snapshot.read_bytes())

    def harm_snapshot(self):
        if self._chance.random() < 0.5:
            harm(self.directory.snapshot, self._chance, self._chance.choice(self._snapshots))

    def close(self):
        self.client.close()
        self.manager.close()


def describe(state):
    """All that can be seen of a state, as plain values."""
    table = state.table
    apart = {"table", "log", "notices", "throughput"}
    fields = "key", "status", "facts", "details", "after", "outcome", "history", "job", "host"
    added = table.select()
    return {
        **{name: value for name, value in vars(state).items() if name not in apart},
        "tasks": [[getattr(task, field) for field in fields] for task in table],
        "arguments": [task.arguments for task in added],
        "numbers": [table[task.key] == task for task in table],
        "counts": (+table.counts, +table.totals, +table.cancels),
        "failures": sorted((group.name, group.count) for group in table.failures.largest()),
        "links": (table.links.makers, [table.links.with_dependants([task.key]) for task in added]),
        "waits": (table.running, table.predecessors),
        "files": (table.result_files, table.argument_files),
        "rate": state.throughput.rate,
    }
