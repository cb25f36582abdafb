"""One run of the system's `ssh`, which starts `hpcdispatch serve` on a host."""

import os
import re
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from hpcdispatch.client.location import check_time_limit
from hpcdispatch.client.remote.protocol import HEADER, HEARTBEAT_PERIOD, Greeting
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.terminal import printable
from hpcdispatch.errors import UsageError
from hpcdispatch.units import format_duration

_SILENCE_LIMIT = 6 * HEARTBEAT_PERIOD
_TELL_AFTER, _LOGIN_TIMEOUT, _START_TIMEOUT = 30, 40, 120
_LOGGED_IN = "hpcdispatch: logged in"
_DENIED = re.compile(
    "Permission denied|[Aa]uthentication fail|Host key verification failed|No more authentication"
)
_UNREACHABLE = re.compile(
    "Could not resolve|connect to host|[Tt]imed out|Timeout, server|Broken pipe|open failed"
    "|Connection reset|kex_exchange_identification|forwarding failed"
)


class DeniedError(UsageError):
    """The host has refused the login, or wants an answer that could not be asked for."""


class UnreachableError(UsageError):
    """The network has failed before any login."""


class StartError(UsageError):
    """Any other failure to start."""


class SilentError(StartError):
    """Nothing has happened for too long."""


class LostError(Exception):
    """The connection has ended or gone silent."""


def can_prompt() -> bool:
    """Whether ssh has a way to ask for a password. With none, it would send empty ones."""
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return True
    rule = os.environ.get("SSH_ASKPASS_REQUIRE")
    has_screen = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    return "SSH_ASKPASS" in os.environ and rule != "never" and (has_screen or rule == "force")


def _start_script(python: str | None) -> bytes:
    """Input for bash, so that the user's own shell, of whatever kind, reads none of it.

    A login shell gives the site's variables. Its files get neither of our two streams.
    """
    program = "hpcdispatch"
    if python:
        is_in_home = "/" in python and not python.startswith("/")
        program = f"{'~/' * is_in_home}{shlex.quote(python.removeprefix('~/'))} -m hpcdispatch"
    serve = f"PATH=$PATH:$1; cd / && exec -- {program} serve <&3 >&4 3<&- 4>&-"
    login = f'exec bash -lc {shlex.quote(serve)} bash "$PATH" 3<&0 4>&1 </dev/null >&2'
    return os.fsencode(f"echo {_LOGGED_IN} >&2; {login}\n")


class Ssh:
    def __init__(
        self, host: str, python: str | None, *, prompts: int | None, may_share: bool = True
    ) -> None:
        """`prompts` is how often it may ask for a password. None leaves that to ssh."""
        self._host, self._python, self._may_prompt = host, python, prompts != 0
        self._unread, self._shown = b"", 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # Most clients' configurations would send the locale along.
        variables = {k: v for k, v in os.environ.items() if not re.fullmatch("LANG|LC_.*", k)}
        options = ["RemoteCommand=none", "ServerAliveInterval=15"]
        options += [] if may_share else ["ControlPath=none"]
        if prompts == 0:
            options += ["BatchMode=yes", "ConnectTimeout=20"]
            # A jump host's ssh gets none of these options.
            variables |= {"SSH_ASKPASS": str(Path(__file__).with_name("refuse-prompt"))}
            variables |= {"SSH_ASKPASS_REQUIRE": "force", "DISPLAY": variables.get("DISPLAY", ":")}
        elif prompts:
            options += [f"NumberOfPasswordPrompts={prompts}"]
        destination = re.sub(r"[][]", "", host)
        argv = ["ssh", "-T", "-x", *(f"-o{each}" for each in options), "--", destination, "bash -s"]
        # It shares our terminal, and has to outlast a Ctrl-C until we have said goodbye.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=variables,
                start_new_session=not self._may_prompt,
            )
        except OSError as error:
            self._errors.close()
            raise StartError(f"ssh cannot be run: {error}. Install the OpenSSH client.") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    # Starting

    def start(self) -> None:
        """Wait until the far end serves, and check that it suits this one."""
        try:
            with suppress(OSError):
                self._input.write(_start_script(self._python))
            greeting = self._wait_for_greeting()
            if greeting[:2] != Greeting.own()[:2]:
                raise StartError(self._mismatch(greeting))
        except BaseException:
            self.close()
            raise

    def _wait_for_greeting(self) -> Greeting:
        began = since = time.monotonic()
        has_told = False
        while not (found := Greeting.find(self._unread)):
            check_time_limit()
            now = time.monotonic()
            if self._may_prompt and not self._show_errors():
                since = now  # The user may take any time to answer.
            timeout = _START_TIMEOUT if _LOGGED_IN in self._said() else _LOGIN_TIMEOUT
            if now - since > timeout:
                raise SilentError(
                    f"hpcdispatch has not started on {self._host} in {format_duration(timeout)}. "
                    f"See whether `ssh {self._host} bash -lc true` hangs.{self._last_words()}"
                )
            if now - began > _TELL_AFTER and not has_told:
                has_told = True
                say(f"Still waiting for ssh to log in to {self._host}, and start hpcdispatch.")
            if select.select([self._output], [], [], 0.1)[0]:
                if not (more := self._output.read(2**16)):
                    raise self._failure()
                self._unread += more
        greeting, self._unread = found
        return greeting

    def _said(self) -> str:
        size = os.fstat(fd := self._errors.fileno()).st_size
        return os.pread(fd, size, 0).decode(errors="replace").replace("\r", "")

    def _show_errors(self) -> bool:
        """Pass on what ssh says before the login, such as how to answer. True after it."""
        before, is_over, _ = self._said().partition(_LOGGED_IN)
        new, self._shown = before[self._shown :], len(before)
        if new:
            print(printable(new), end="", file=sys.stderr, flush=True)
        return bool(is_over)

    def _last_words(self) -> str:
        lines = self._said().rpartition(_LOGGED_IN)[2].strip().splitlines()[-8:]
        return "".join(f"\n  {line}" for line in lines)

    def _failure(self) -> UsageError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        host, said, words = self._host, self._said(), self._last_words()
        if _LOGGED_IN in said and self._process.returncode != 255:
            return StartError(self._not_started(words))
        if _LOGGED_IN not in said and _DENIED.search(said):
            advice = f"Check that `ssh {host}` lets you in."
            if not self._may_prompt:
                advice = (
                    f"There is no terminal to ask on, so log in with `ssh {host}` first, and share "
                    "that connection by ControlMaster in ~/.ssh/config; or use a key and an agent."
                )
            return DeniedError(f"{host} has not let ssh log in. {advice}{words}")
        advice = f"Check that `ssh {host}` works."
        if "Could not resolve" in said:
            advice += " For a new folder here with a colon in its name, begin with ./"
        kind = UnreachableError if _UNREACHABLE.search(words) else StartError
        return kind(f"ssh has not reached {host}. {advice}{words}")

    def _not_started(self, words: str) -> str:
        if "There is no command 'serve'" in words:
            problem = f"The hpcdispatch on {self._host} is too old to work over ssh."
        elif self._python and self._process.returncode in (126, 127):
            problem = f"{self._host} has no program {self._python}."
        elif self._process.returncode == 127 or "No module named hpcdispatch" in words:
            where = f"in {self._python}" if self._python else "on PATH"
            problem = f"{self._host} has no hpcdispatch {where}."
        else:
            return (
                f"hpcdispatch has not started on {self._host}. Check that its login files let "
                f"`ssh {self._host} bash -lc true` through, and that the installation works.{words}"
            )
        return f"{problem} If another Python there has it, give that as remote_python. {_install()}"

    def _mismatch(self, theirs: Greeting) -> str:
        ours = Greeting.own()
        if theirs.python != ours.python:
            return (
                f"This is Python {ours.python}, and {self._host} runs hpcdispatch in Python "
                f"{theirs.python} ({theirs.executable}). Both need the same version. "
                f"Use Python {theirs.python} here. {_install()}"
            )
        return (
            f"This is hpcdispatch {ours.version}, and {self._host} has {theirs.version}. On "
            f"{self._host}, run:\n  {shlex.quote(theirs.executable)} -m pip install "
            f"hpcdispatch=={ours.version}"
        )

    # Messages

    def send(self, kind: int, data: bytes) -> None:
        rest = memoryview(HEADER.pack(kind, len(data)) + data)
        while rest:
            rest = rest[self._input.write(rest) :]

    def receive(self) -> tuple[int, bytearray]:
        kind, length = HEADER.unpack(self._read(HEADER.size))
        return kind, self._read(length)

    def _read(self, length: int) -> bytearray:
        data, known, self._unread = bytearray(length), self._unread[:length], self._unread[length:]
        data[: len(known)] = known
        rest = memoryview(data)[len(known) :]
        while rest:
            if not select.select([self._output], [], [], _SILENCE_LIMIT)[0]:
                raise LostError(f"nothing has come for {format_duration(_SILENCE_LIMIT)}")
            if not (count := os.readv(self._output.fileno(), [rest])):
                raise LostError(self._why_ended())
            rest = rest[count:]
        return data

    def _why_ended(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        if self._process.returncode == 255 and (words := self._last_words()):
            return words.splitlines()[-1].strip(" .")
        return "it was closed"

    def end(self) -> None:
        """From any thread. Unlike a kill, it lets ssh restore the terminal during a prompt."""
        self._process.terminate()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self.end()
        for file in (self._input, self._output, self._errors):
            file.close()


def _install() -> str:
    version, python, _ = Greeting.own()
    return (
        f"Or run this there:\n  python{python} -m venv ~/hd && ~/hd/bin/pip install "
        f"hpcdispatch=={version}\nand add --remote-python hd/bin/python, or "
        'remote_python="hd/bin/python" in Python or in a profile.'
    )
