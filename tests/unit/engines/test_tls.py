"""It can fail only with OpenSSL 3.4 or later, so scripts/check-install runs it too."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcdispatch.engines.dask.credential import make_credential
from hpcdispatch.engines.dask.tls import security


def connect(keys):
    near, far = socket.socketpair()
    server = keys.get_listen_args("scheduler")["ssl_context"]
    client = keys.get_connection_args("worker")["ssl_context"]
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(client.wrap_socket, far)
        return server.wrap_socket(near, server_side=True), worker.result()


def test_a_dead_peer_breaks_no_other_connection(tmp_path):
    (path := tmp_path / "credential").write_bytes(make_credential())
    (broken, dead), (sound, alive) = connect(security(path)), connect(security(path))
    with broken, sound, alive:
        dead.close()
        with pytest.raises(OSError):
            broken.send(b"task")
        sound.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            sound.recv(1)
