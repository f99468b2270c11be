"""Recognise loopback addresses, which only this machine can reach."""

import ipaddress
from contextlib import suppress

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
