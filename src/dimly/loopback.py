"""The addresses that only this machine can reach."""

import ipaddress
from contextlib import suppress

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
