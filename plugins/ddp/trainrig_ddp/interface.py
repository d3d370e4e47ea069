"""Tells gloo which network interface to use, where its own choice could not reach the other nodes.

gloo listens at the address of the host's name, and Debian, Ubuntu and many containers give that a loopback address.
NCCL chooses otherwise, so this would break only the gloo groups that the engine has beside NCCL's.
"""

from __future__ import annotations

import os
import socket
from ipaddress import ip_address
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_interface(store: dist.Store, rank: int, size: int, master: str) -> None:
    """Takes the one that leads to rank 0, or on rank 0's own node the one that leads to another. All ranks call it."""
    own = _own_address_towards(master)
    store.set(f"address/{rank}", own or "")
    if os.environ.get(_VARIABLE) or _is_name_reachable():
        return
    if own is None:
        others = (store.get(f"address/{each}").decode() for each in reversed(range(size)))
        own = next(filter(None, map(_own_address_towards, filter(None, others))), None)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ[_VARIABLE] = name


def _own_address_towards(host: str) -> str | None:
    """None for a loopback address. Connecting a datagram socket only looks the route up, and sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own: str = probe.getsockname()[0]
    except OSError:  # Such as a name whose first address is IPv6, on a node without it. gloo is left to choose.
        return None
    return None if ip_address(own).is_loopback else own


def _is_name_reachable() -> bool:
    """As gloo does, this takes the first address of the host's name that is the host's own."""
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    try:
        named = [str(each[4][0]) for each in socket.getaddrinfo(socket.gethostname(), None)]
    except socket.gaierror:
        return False
    usable = [each for each in named if each in own or ip_address(each).is_loopback]
    return bool(usable) and not ip_address(usable[0]).is_loopback
