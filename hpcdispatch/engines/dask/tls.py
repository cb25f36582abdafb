"""Mutual TLS for Dask, on sockets whose failures stay their own."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Security


def _clearing_errors(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an operation so that it clears OpenSSL's errors. From OpenSSL 3.4, Python leaves a
    broken pipe in the thread's queue of errors, where every other connection takes it for its own.
    One dead job would cut off all the rest."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return operation(*args, **kwargs)
        except ssl.SSLError:
            raise
        except OSError:
            # Nothing in `ssl` just empties that queue, but refusing a list of ciphers does.
            with suppress(ssl.SSLError):
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")
            raise

    return guarded


class _Socket(ssl.SSLSocket):
    do_handshake = _clearing_errors(ssl.SSLSocket.do_handshake)
    read = _clearing_errors(ssl.SSLSocket.read)
    send = _clearing_errors(ssl.SSLSocket.send)


class _Security(Security):
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_our_sockets(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_our_sockets(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def _with_our_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _Socket
    return arguments


def security(credential: object) -> Security:
    roles, path = ("client", "scheduler", "worker"), str(credential)
    files = {f"tls_{role}_{part}": path for role in roles for part in ("cert", "key")}
    return _Security(require_encryption=True, tls_ca_file=path, **files)  # type: ignore[no-untyped-call]
