"""Which of this host's addresses to use. Nothing here asks the way to an outside address."""

import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from hpcdispatch.errors import UsageError

LOOPBACK = "127.0.0.1"


def _interfaces() -> dict[str, list[str]]:
    stats = psutil.net_if_stats()
    found = {
        name: [address.address for address in addresses if address.family == socket.AF_INET]
        for name, addresses in psutil.net_if_addrs().items()
        if name not in stats or stats[name].isup
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def interface_address(name: str, option: str) -> str:
    interfaces = _interfaces()
    if name not in interfaces:
        listed = ", ".join(f"{known} ({addresses[0]})" for known, addresses in interfaces.items())
        raise UsageError(
            f"{option}={name!r}, but {socket.gethostname()} has no such interface with an IPv4 "
            f"address. It has: {listed}. Use `interface` for the nodes of jobs, and "
            "`head_interface` for the host of the manager."
        )
    return interfaces[name][0]


def head_hosts(interface: str | None) -> list[str]:
    """Where a head listens: first on the address of this host's name, then on its others."""
    if interface:
        return [interface_address(interface, "head_interface")]
    own = [address for addresses in _interfaces().values() for address in addresses]
    named = []
    with suppress(OSError):
        resolved = socket.gethostbyname(socket.gethostname())
        named = [resolved] if resolved in own or resolved.startswith("127.") else []
    others = [address for address in own if not address.startswith("127.")]
    return list(dict.fromkeys(named + others)) or [LOOPBACK]


def outward(hosts: list[str]) -> str:
    """The address to give to others: the first that is not loopback, if there is one."""
    return next((host for host in hosts if not host.startswith("127.")), hosts[0])


def first_reachable(addresses: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], str] | None:
    """The first address that answers, and the address of ours that leads there."""
    for address in addresses:
        with suppress(OSError), socket.create_connection(address, timeout=3) as connection:
            return address, connection.getsockname()[0]
    return None
