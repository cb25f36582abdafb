"""The far end: `hpcdispatch serve` makes the calls that arrive on its standard input.

It holds nothing that the client cannot give again, so it may be killed at any moment.
"""

import io
import os
import pickle
import sys
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from hpcdispatch.client.remote.protocol import HEADER, HEARTBEAT_PERIOD, Greeting, Kind
from hpcdispatch.errors import DispatchError
from hpcdispatch.limits import limits_behind
from hpcdispatch.processes import START_FOLDER


class _Replies(io.TextIOBase):
    """The stream to the client. As text, it takes what is said to the user."""

    def __init__(self, fd: int) -> None:
        self._file, self._lock = os.fdopen(fd, "wb"), threading.Lock()
        self._send(Greeting.own().line())

    def _send(self, *parts: bytes) -> None:
        with self._lock:
            try:
                self._file.writelines(parts)
                self._file.flush()
            except OSError:  # The client has gone, perhaps while a call hangs.
                os._exit(0)

    def send(self, kind: Kind, data: bytes = b"") -> None:
        self._send(HEADER.pack(kind, len(data)), data)

    def write(self, text: str) -> int:
        self.send(Kind.NOTICE, text.encode(errors="backslashreplace"))
        return len(text)

    def beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_PERIOD)
            self.send(Kind.HEARTBEAT)


def serve() -> NoReturn:
    # Nothing that is printed or started here may touch the two streams.
    requests, replies = os.fdopen(os.dup(0), "rb"), _Replies(os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stderr = replies
    os.environ["PATH"] = ":".join(dict.fromkeys(os.environ.get("PATH", os.defpath).split(":")))
    # As at a prompt. Below that, each `bash -c` would take itself for sshd's, and read ~/.bashrc.
    os.environ["SHLVL"] = "1"
    threading.Thread(target=replies.beat, daemon=True).start()
    import_module(f"{__package__}.location")  # For the first call, which is on its way.
    while len(header := requests.read(HEADER.size)) == HEADER.size:
        _, length = HEADER.unpack(header)
        if len(request := requests.read(length)) == length:
            replies.send(*_answer(request))
    os._exit(0)


def _answer(request: bytes) -> tuple[Kind, bytes]:
    try:
        folder, function, args, kwargs = pickle.loads(request)
        os.chdir(next(filter(os.path.isdir, (folder, *Path(folder).parents))))
        return Kind.VALUE, pickle.dumps(function(*args, **kwargs), pickle.HIGHEST_PROTOCOL)
    except (DispatchError, OSError) as error:
        return Kind.ERROR, pickle.dumps(error)
    except Exception as error:  # Its class may be unknown to the client.
        words = f"hpcdispatch has failed.{limits_behind(repr(error))}\n{traceback.format_exc()}"
        return Kind.ERROR, pickle.dumps(DispatchError(words))
    finally:
        os.chdir(START_FOLDER)
