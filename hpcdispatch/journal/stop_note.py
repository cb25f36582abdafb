"""Why a run has no manager, for when no journal could be told: see `RunDirectory.stop_note`."""

from contextlib import suppress

import msgspec

from hpcdispatch.file_io import read_whole, write_in_place
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import storable

#: Of the message, so that the note fits the page that is set aside for it.
_MAX_BYTES = 4000


def leave_stop_note(directory: RunDirectory, message: str) -> None:
    while len(msgspec.json.encode(message := storable(message))) > _MAX_BYTES:
        third = len(message) // 3
        message = f"{message[:third]}\n[...]\n{message[-third:]}"
    with suppress(OSError):
        write_in_place(directory.stop_note, msgspec.json.encode((directory.leases.last(), message)))


def read_stop_note(directory: RunDirectory) -> str | None:
    """The note, unless another manager has started since."""
    with suppress(OSError, msgspec.DecodeError):
        lease, message = msgspec.json.decode(read_whole(directory.stop_note), type=tuple[int, str])
        return message if lease >= directory.leases.last() else None
    return None
