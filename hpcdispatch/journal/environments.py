"""Each client's private file of variables, which lasts only while tasks may need it."""

import os
from contextlib import suppress
from zlib import crc32

from hpcdispatch.file_io import sync_directory
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Blob
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.task import Status
from hpcdispatch.retries import retried

PRIVATE_FILE = "environment"


@retried
def store_environment(directory: RunDirectory, client: int, data: bytes) -> Blob:
    path = directory.clients[client] / PRIVATE_FILE
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
        offset = file.tell()
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if not offset:
        sync_directory(path.parent)
    return Blob(str(path.relative_to(directory.path)), (offset, len(data), crc32(data)))


class EnvironmentCleaner:
    """Deletes each client's private file once no task needs it."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._removed: set[int] = set()

    def remove_unneeded(self) -> None:
        state = self._replay.state
        closed = {number for number, client in state.clients.items() if state.is_closed(client)}
        if not (candidates := closed - self._removed) or self._replay.unreadable():
            return
        for number in candidates - self._needed():
            with suppress(OSError):
                (self._replay.directory.clients[number] / PRIVATE_FILE).unlink(missing_ok=True)
                self._removed.add(number)

    def _needed(self) -> set[int]:
        """The clients with a task that may yet run, if only after a `resume`."""
        state = self._replay.state
        cancelled = state.recently_cancelled()
        needed = set()
        for lineage in state.lineages.values():
            # A node may hold a task under an earlier submission than the one that it has now.
            open_ids = (each.id for each in lineage if state.table.counts[each.id, Status.OPEN])
            newest_open = max(open_ids, default=(0, 0))
            for each in lineage:
                may_resume = state.table.counts[each.id, Status.FAILED] or each.id in cancelled
                if each.code.environment and (may_resume or each.id <= newest_open):
                    needed.add(int(each.code.environment.name.split("/")[1]))
                    needed.add(each.id[0])  # A child's variables are changes to its parent's.
        return needed
