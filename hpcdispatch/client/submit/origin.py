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
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)")
_BEARER = re.compile(r"(?i)(\b(?:bearer|basic|authorization:) +)[^\s'\"]+")
#: A flag or a name, and what may be its value.
_SETTING = re.compile(
    r"""(?<![\w-])(-{0,2})([A-Za-z_][\w-]*)(=|: *| +)(?=('[^']*'|"[^"]*"|[^\s'"&]+))"""
)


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
    found, secrets, is_secret = [], credentials(), False
    for word in words:
        shown = _HIDDEN if is_secret else word
        for secret in [*secrets, *_secrets_in(word)]:
            shown = shown.replace(secret, _HIDDEN)
        found.append(_BEARER.sub(rf"\1{_HIDDEN}", _URL_PASSWORD.sub(rf"\1{_HIDDEN}", shown)))
        is_secret = word.startswith("-") and "=" not in word and _is_secret(word)
    return found


def _secrets_in(word: str) -> list[str]:
    settings = _SETTING.findall(word)
    return [
        v for dashes, name, sign, v in settings if (dashes or sign.strip()) and _is_secret(name)
    ]


def _is_secret(name: str) -> bool:
    return is_credential(name.lstrip("-").replace("-", "_"))
