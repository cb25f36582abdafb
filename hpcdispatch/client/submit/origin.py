"""How this process was started, for `status` and for each row's code."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpcdispatch.client.views import notebook
from hpcdispatch.journal.records import Origin, storable
from hpcdispatch.tasks.variables import credentials, is_credential

_HIDDEN = "***"
_MAX_LINE, _GIT_TIMEOUT = 10_000, 5
_NAME = re.compile(r"[\w.-]+")
#: After a name: what makes it a setting, and the value.
_VALUE = re.compile(r"""["']?(\s*[=:]\s*|\s+)('[^']*'?|"[^"]*"?|\S+)""")
_URL_USER = re.compile(r"://[^/\s]*@")
#: All that follows these may be secret: a header's value has several words, and a hook has a URL.
_SECRET_TO_THE_END = {"authorization", "proxy-authorization", "cookie", "bearer", "--on-end"}


def current_origin() -> Origin:
    # One look tells both. No file of the repository is written, and none of its hooks is run.
    git = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false"]
    commit, has_changes = None, False
    with suppress(OSError, subprocess.SubprocessError):
        if any((folder / ".git").exists() for folder in (Path.cwd(), *Path.cwd().parents)):
            said = subprocess.run(
                [*git, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-uno"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_GIT_TIMEOUT,
            ).stdout
            if found := re.match(rb"# branch.oid ([0-9a-f]+)\n", said):
                commit, has_changes = found[1].decode(), bool(re.search(rb"\n[^#]", said))
    return Origin(storable(_line())[:_MAX_LINE], time.time(), commit, has_changes)


def _line() -> str:
    if notebook.is_in_kernel():
        return f"# the notebook {os.environ.get('JPY_SESSION_NAME', '')}".strip()
    words = ["python", *sys.orig_argv[1:]]
    if words[1:3] == ["-m", "hpcdispatch"]:
        words = words[2:]
    elif words[1:] and Path(words[1]).name == "hpcdispatch":
        words = ["hpcdispatch", *words[2:]]
    return shlex.join(_without_secrets(words))


def storable_argv(argv: list[str]) -> list[bytes] | None:
    return list(map(os.fsencode, argv)) if _without_secrets(argv) == argv else None


def _without_secrets(words: Iterable[str]) -> list[str]:
    """With no value of a variable, a flag or a parameter that is named like a credential."""
    found, secrets, is_value = [], credentials(), False
    for word in words:
        shown = _HIDDEN if is_value else word
        for secret in secrets:
            shown = shown.replace(secret, _HIDDEN)
        found.append(_URL_USER.sub(f"://{_HIDDEN}@", _without_settings(shown)))
        is_value = word.startswith("-") and bool(_NAME.fullmatch(word)) and _is_secret(word)
    return found


def _without_settings(word: str) -> str:
    shown, end = "", 0
    for name in _NAME.finditer(word):
        value = name.start() >= end and _is_secret(name[0]) and _VALUE.match(word, name.end())
        is_open_ended = name[0].lower() in _SECRET_TO_THE_END
        if value and (value[1].strip() or name[0].startswith("-") or is_open_ended):
            # A word that begins with the name is one setting, whatever its value holds.
            is_last = is_open_ended or word[: name.start()] in (
                "",
                "--grid=",
                "--env=",
                "--task-env=",
            )
            shown += word[end : value.start(2)] + _HIDDEN
            end = len(word) if is_last else value.end()
    return shown + word[end:]


def _is_secret(name: str) -> bool:
    return name.lower() in _SECRET_TO_THE_END or is_credential(
        re.sub(r"[.-]", "_", name.lstrip("-"))
    )
