"""Laying a submitter's variables under those that the job has set itself."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from hpcdispatch.options import user_path
from hpcdispatch.retries import retried
from hpcdispatch.tasks.variables import (
    INHERITED,
    SEARCH_PATHS,
    describes_job,
    describes_terminal,
    mark,
)

#: A process reads these only as it starts.
_READ_AT_START = re.compile(r"(LD_|PYTHON|MALLOC_|LC_).*|LANG|GLIBC_TUNABLES")
#: A node's own that can look inherited, in a job that was submitted by hand.
_LOCAL_STORAGE = re.compile(r".*(SCRATCH|TMP|JOBFS).*")


class JobVariables:
    def __init__(
        self, job: Mapping[str, str], fixed: Collection[str], script: Path, *, is_batch: bool
    ) -> None:
        """`fixed` names those that were set for this slot."""
        self._job = {name: value for name, value in job.items() if name != INHERITED}
        self._marks: dict[str, str] = json.loads(job.get(INHERITED, "{}"))
        self._is_batch = is_batch
        commands = _commands_in(script)
        self._has_setup = bool(re.search(r"\b(source|module|conda)\b", commands))
        # Setting a variable to the value that it inherited leaves no other trace.
        self._fixed = {*fixed, *(_names_set(commands) - SEARCH_PATHS)}

    def is_own(self, name: str) -> bool:
        """Whether the scheduler, the node's profile, `setup` or `env` has set or unset it."""
        if name in self._fixed or describes_job(name):
            return True
        if describes_terminal(name) and not self._is_batch:
            return True
        value = self._job.get(name)
        return self._marks.get(name) != (None if value is None else mark(name, value))

    def __contains__(self, name: object) -> bool:
        return self.is_own(str(name))

    def over(self, submitted: Mapping[str, str]) -> dict[str, str]:
        merged = {}
        for name in {**self._job, **submitted}:
            if name in SEARCH_PATHS and name in self._job and name not in self._fixed:
                value = self._search_path(name, submitted.get(name, "")) or None
            elif self.is_own(name) or (name not in submitted and _LOCAL_STORAGE.match(name)):
                value = self._job.get(name)
            else:
                value = submitted.get(name)
            if value is not None:
                merged[name] = value
        return merged

    def _search_path(self, name: str, submitted: str) -> str:
        """A search path in which the submitter's folders replace the inherited ones."""
        ours, inherited = self._job[name], self._marks.get(name, "")
        if submitted == inherited:
            return ours
        theirs = submitted.split(":")
        if inherited and f":{inherited}:" in f":{ours}:":
            before, _, after = f":{ours}:".partition(f":{inherited}:")
            # `module load` adds nothing that was inherited, though the job may need it.
            needed = inherited.split(":") if self._has_setup else []
            folders = [*before.split(":"), *theirs, *(f for f in needed if f not in theirs)]
            return ":".join(filter(None, [*folders, *after.split(":")]))
        known = {*ours.split(":"), *inherited.split(":")}
        return ":".join([ours, *(folder for folder in theirs if folder and folder not in known)])


def needs_new_process(variables: Mapping[str, str]) -> bool:
    names = filter(_READ_AT_START.fullmatch, {*variables, *os.environ})
    return any(variables.get(name) != os.environ.get(name) for name in names)


def _commands_in(script: Path) -> str:
    """The job's script and the files that it sources, without their comments."""
    text = _uncommented(script)
    files = re.findall(r"""(?m)(?:^|[;&])\s*(?:source|\.)\s+["']?([^\s;&"']+)""", text)
    paths = (user_path(os.path.expandvars(file)) for file in files if "profile" not in file)
    start = "".join(re.findall(r"(?m)^\s*cd '?(/[^'\n|]*?)'? \|\| exit", text)[:1])
    return "\n".join([text, *(_uncommented(start / path) for path in paths)])


def _uncommented(path: Path) -> str:
    with suppress(OSError):
        return re.sub(r"(?m)^\s*#.*", "", retried(path.read_text)(errors="replace"))
    return ""


def _names_set(commands: str) -> set[str]:
    """The variables that they set, except by default as in `export N=${N:-4}`."""
    exported = " ".join(re.findall(r"\bexport\s([^;\n]*)", commands))
    unset = " ".join(re.findall(r"\bunset\s([^;\n]*)", commands))
    assigned = re.findall(r"""(?:^|\s)(\w+)=(?!"?\$\{\1\b)""", exported)
    return {*assigned, *unset.split()}
