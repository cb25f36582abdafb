"""A submitter's environment: which variables travel with a task, and which are the job's own."""

from __future__ import annotations

import json
import os
import pickle
import re
import socket
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple
from zlib import crc32

from hpcdispatch.file_io import Buffer
from hpcdispatch.processes import current_umask
from hpcdispatch.schedulers import BATCH_SYSTEMS

_OF_A_JOB = re.compile(
    "".join(f"{batch.job_variables}|" for batch in BATCH_SYSTEMS if batch.job_variables)
    + r"_?HPCDISPATCH_.*|(PMIX?|PALS|OMPI_COMM_WORLD)_.*"
    r"|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|LOCAL_RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TMPDIR|HOSTNAME|KRB5CCNAME|PWD"
)
_OF_A_TERMINAL = re.compile(
    r"(COLOR)?TERM|TERM(_PROGRAM|_SESSION|CAP|INFO).*|COLUMNS|LINES|(WAYLAND_)?DISPLAY|XAUTHORITY"
    r"|WINDOWID|STY|TMUX.*|SSH_(CLIENT|CONNECTION|TTY|AUTH_SOCK|AGENT_PID)|GPG_TTY|DBUS_.*"
    r"|XDG_(SESSION_.*|RUNTIME_DIR|SEAT|VTNR)|VSCODE_.*|JPY_.*|SHLVL|OLDPWD|PS[1-4]|_"
)
_CREDENTIAL = re.compile(
    r"(^|_)(SECRET|CREDENTIALS?|JWT|PASSPHRASE|AUTH)(_|$)|(^|_)TOKEN$|PASSW(OR)?D"
    r"|(API|ACCESS|PRIVATE|LICEN[CS]E)_?KEY|^X509_"
)
_SHORTEST_SECRET = 8
#: Lists of folders, to which a job's setup adds its own.
SEARCH_PATHS = frozenset(
    {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "MANPATH", "MODULEPATH"}
    | {"PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CLASSPATH", "PERL5LIB", "R_LIBS"}
)
THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
#: Tells a job which of its variables came from whoever submitted it, and not from its node.
INHERITED = "_HPCDISPATCH_INHERITED"


def mpi_slots(count: int) -> dict[str, str]:
    """How many ranks `mpirun` of Open MPI 4 and 5 may start on this host."""
    return dict.fromkeys(
        ("OMPI_MCA_orte_set_default_slots", "PRTE_MCA_prte_set_default_slots"), str(count)
    )


def describes_job(name: str) -> bool:
    return bool(_OF_A_JOB.fullmatch(name))


def describes_terminal(name: str) -> bool:
    return bool(_OF_A_TERMINAL.fullmatch(name))


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name.upper()))


def credentials() -> list[str]:
    """The values of this process's variables that are named like credentials."""
    found = {value for name, value in os.environ.items() if is_credential(name)}
    return sorted(value for value in found if len(value) >= _SHORTEST_SECRET)


def holds_credential(data: Any) -> bool:
    return any(re.search(re.escape(os.fsencode(each)), data) for each in credentials())


def is_compared(name: str) -> bool:
    """Whether a new value is a reason not to reuse the result of a task that read it."""
    is_local = describes_job(name) or describes_terminal(name) or name in SEARCH_PATHS
    return not (is_local or is_credential(name))


def travelling(environ: Mapping[str, str]) -> dict[str, str]:
    host = socket.gethostname()
    return {
        name: value
        for name, value in environ.items()
        if not (describes_job(name) or describes_terminal(name))
        and not ("HOST" in name and value == host)
    }


def mark(name: str, value: str) -> str:
    """Enough of a value to recognise it by."""
    if name in SEARCH_PATHS:
        return value
    return f"{crc32(os.fsencode(value)):x}"


def with_marks(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables with marks for a job to inherit. A manager in a job passes on its job's."""
    marks = {name: mark(name, value) for name, value in environ.items()}
    return {INHERITED: json.dumps(marks), **environ}


class Environment(NamedTuple):
    variables: dict[str, str]
    argv: list[str]
    umask: int

    @classmethod
    def current(cls) -> Environment:
        return cls(travelling(os.environ), [*sys.argv], current_umask())

    def dump(self, base: Environment | None = None) -> bytes:
        """Pickle it: with a `base`, only the variables that differ from that."""
        known = base.variables if base else {}
        now = self.variables
        changed = {k: now.get(k) for k in {**known, **now} if known.get(k) != now.get(k)}
        return pickle.dumps((changed, self.argv, self.umask))

    @classmethod
    def load(cls, dumped: Buffer, base: Environment | None = None) -> Environment:
        changed, argv, umask = pickle.loads(dumped)
        merged = {**(base.variables if base else {}), **changed}
        return cls({k: v for k, v in merged.items() if v is not None}, argv, umask)


def raw_variables() -> dict[bytes, bytes]:
    """What `os.environ` wraps, which is some fifty times quicker to compare."""
    return os.environ._data  # type: ignore[attr-defined,no-any-return]


def quick_state() -> tuple[object, ...]:
    """A value that equals an earlier one if `Environment.current` would."""
    return raw_variables().copy(), [*sys.argv], current_umask()
