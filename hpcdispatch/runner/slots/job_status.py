"""What slots know of their job's end, in memory that they share with their runner."""

import ctypes
import mmap

from hpcdispatch.file_io import shared_file


class JobStatus(ctypes.Structure):
    """Only the runner writes it."""

    _fields_ = (
        # When tasks are ended, on a clock that is `suspended` seconds behind the monotonic one.
        ("leave_at", ctypes.c_double),
        ("suspended", ctypes.c_double),
        # Whether the job has had a TERM. It is set at once, so that no result slips through.
        ("has_had_term", ctypes.c_bool),
        # Whether tasks are to save, and whether all are to end. These wait for the next two.
        ("is_warned", ctypes.c_bool),
        ("is_terminated", ctypes.c_bool),
        # A bit for each signal that the scheduler has sent to every process, and to every step.
        ("reached_all", ctypes.c_uint64),
        ("reached_steps", ctypes.c_uint64),
        # See `JobSignals`.
        ("idle_child", ctypes.c_int),
    )

    @classmethod
    def create(cls) -> int:
        """Returns a file descriptor, for `open`."""
        return shared_file(ctypes.sizeof(cls))

    @classmethod
    def open(cls, fd: int) -> "JobStatus":
        return cls.from_buffer(mmap.mmap(fd, ctypes.sizeof(cls)))
