"""Naming the `ulimit` that may be behind a failure."""

import re
import resource
import socket
from typing import NamedTuple


class _Limit(NamedTuple):
    kind: int
    flag: str
    what: str
    #: Bytes in the unit that `ulimit` shows.
    unit: int
    #: Below this it is named whatever the error says, since a process may die without a word.
    low: float
    symptoms: str


_NO_THREAD = "start new thread|pthread_create|temporarily unavailable"
_NO_MEMORY = f"MemoryError|allocate memory|malloc|failed to map|bad_alloc|{_NO_THREAD}"
_LIMITS = (
    _Limit(resource.RLIMIT_NOFILE, "-n", "open files", 1, 128, "Too many open files"),
    _Limit(resource.RLIMIT_NPROC, "-u", "processes and threads", 1, 128, _NO_THREAD),
    _Limit(resource.RLIMIT_AS, "-v", "kB of virtual memory", 1024, 2**31, _NO_MEMORY),
    _Limit(resource.RLIMIT_DATA, "-d", "kB of data", 1024, 2**30, _NO_MEMORY),
    _Limit(resource.RLIMIT_FSIZE, "-f", "kB in a file", 1024, 0, "File too large|SIGXFSZ"),
    _Limit(resource.RLIMIT_CPU, "-t", "seconds of CPU time", 1, 600, "SIGXCPU"),
)


def limits_behind(error: object) -> str:
    """Sentences to add to a message: one for each limit of this process that may be its cause."""
    sentences = ""
    for limit in _LIMITS:
        value, _ = resource.getrlimit(limit.kind)
        is_suspect = value < limit.low or re.search(limit.symptoms, str(error))
        if value != resource.RLIM_INFINITY and is_suspect:
            sentences += (
                f" `ulimit {limit.flag}` on {socket.gethostname()} allows only "
                f"{value // limit.unit:,} {limit.what}: raise it, or ask the site to."
            )
    return sentences
