"""Dask, with mutual TLS. Calls go straight to a worker, so Dask has no task to retry or blame."""

from __future__ import annotations

import asyncio
import datetime
import logging
import threading
from concurrent.futures import Future, wait
from pathlib import Path

import dask
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client, Scheduler, Security, Worker

from hpcdispatch.engines.addresses import LOOPBACK
from hpcdispatch.engines.base import Attachment, relay
from hpcdispatch.journal.files import write_whole

_CONFIG: dict[str, object] = {
    # Even with no dashboard these would serve logs and names to anyone.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Whether a node is dead is the manager's decision.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.idle-timeout": None,
    "distributed.worker.lifetime.duration": None,
    "distributed.worker.use-file-locking": False,
    # These only cost CPU where there are no tasks.
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def _make_credential() -> bytes:
    """A key, and a certificate valid whatever a node's clock says, unlike Security.temporary's."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hpcdispatch")])
    always = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    certificate = builder.not_valid_before(always[0]).not_valid_after(always[1])
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.sign(key, hashes.SHA256()).public_bytes(pem)


def _configure(credential: str) -> Security:
    dask.config.set(_CONFIG)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{part}": credential for role in roles for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=credential, **files)


async def _relay(request: bytes) -> bytes:
    return await asyncio.to_thread(relay, request)


class DaskHead:
    def __init__(self, hosts: list[str], credential: Path) -> None:
        write_whole(credential, _make_credential())
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dask head", daemon=True).start()
        starting = self._start(hosts, _configure(str(credential)))
        asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        self.addresses = [listener.get_host_port() for listener in self._scheduler.listeners]

    async def _start(self, hosts: list[str], security: Security) -> None:
        self._scheduler = await Scheduler(
            host=hosts,  # type: ignore[arg-type]  # It documents, and takes, a list.
            port=0,
            protocol="tls",
            security=security,
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
        )
        self._client = await Client(
            self._scheduler.address, security=security, asynchronous=True, set_as_default=False
        )

    def members(self) -> set[str]:
        return {str(name) for name in list(self._scheduler.aliases)}

    def call(self, member: str, request: bytes) -> Future[bytes]:
        return asyncio.run_coroutine_threadsafe(self._call(member, request), self._loop)

    async def _call(self, member: str, request: bytes) -> bytes:
        address = self._scheduler.aliases[member]
        replies: dict[str, bytes] = await self._client.run(_relay, request, workers=[address])
        return replies[address]

    def close(self) -> None:
        async def stop() -> None:
            await self._client.close()
            await self._scheduler.close()

        wait([asyncio.run_coroutine_threadsafe(stop(), self._loop)], timeout=2)


def start_head(hosts: list[str], credential: Path) -> DaskHead:
    return DaskHead(hosts, credential)


def run_worker(attachment: Attachment) -> None:
    async def serve() -> None:
        worker = await Worker(
            "tls://{}:{}".format(*attachment.head),
            name=attachment.member,
            host=attachment.host,
            protocol="tls",
            security=_configure(attachment.credential),
            nthreads=1,
            memory_limit=0,
            local_directory=attachment.scratch,
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
            death_timeout=60,
        )
        await worker.finished()

    asyncio.run(serve())
