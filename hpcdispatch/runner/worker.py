"""Finding the way from a node to a manager's head, and starting an engine worker on it."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path

import msgspec

from hpcdispatch.engines.addresses import first_reachable
from hpcdispatch.engines.base import Attachment
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.lease import HeadAddress, Lease, LeaseHolder
from hpcdispatch.processes import Child, our_module
from hpcdispatch.runner.allocation import Allocation, RunnerSettings
from hpcdispatch.timers import in_background

#: Beats of the manager, during which no address answered, that prove the network to be at fault.
_UNREACHABLE_BEATS = 2

#: The head's address that answers, and the address of ours that leads there.
Route = tuple[tuple[str, int], str]


class AddressProbe:
    """To one manager."""

    def __init__(self) -> None:
        self._probe: Future[Route | None] | None = None
        self._unreachable_at_beat: int | None = None

    def route(self, holder: LeaseHolder, contact: HeadAddress) -> Route | None:
        """None while it is not known. Raises DispatchError if there is none."""
        self._probe = self._probe or in_background(lambda: first_reachable(contact.addresses))
        if not wait([self._probe], timeout=0.05).done:
            return None
        route, self._probe = self._probe.result(), None
        if route:
            self._unreachable_at_beat = None
        elif self._unreachable_at_beat is None:
            self._unreachable_at_beat = holder.beat
        elif holder.beat - self._unreachable_at_beat >= _UNREACHABLE_BEATS:
            tried = ", ".join(f"{host}:{port}" for host, port in contact.addresses)
            raise DispatchError(
                f"The manager on {holder.process.host} is alive, but {socket.gethostname()} cannot "
                f"connect to it. Tried: {tried}. Name a network that both are on with "
                "`--head-interface`, or keep the manager on the compute nodes with `--manager job`."
            )
        return route


def start_worker(
    settings: RunnerSettings,
    allocation: Allocation,
    lease: Lease,
    route: Route,
    scratch: Path,
    environment: Mapping[str, str],
) -> Child:
    """`scratch` is named by how many workers this runner has started."""
    attachment = Attachment(
        backend=settings.backend,
        head=route[0],
        credential=str(lease.credential),
        member=f"{allocation.node}/{scratch.name}",
        host=allocation.address if settings.interface else route[1],
        scratch=str(scratch),
        size=allocation.size,
        gpus=allocation.gpus,
        for_cluster=settings.for_cluster,
        processes=settings.processes,
    )
    return Child(
        our_module("engines", msgspec.json.encode(attachment).decode()),
        cwd=None if settings.for_cluster else lease.directory.path,
        env=environment,
    )
