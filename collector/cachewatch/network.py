"""Checks for loopback and local hosts."""

from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower().rpartition(".")[2] == "localhost"


def is_local_host(host: str) -> bool:
    """Return whether connections to `host` stay on this machine, and so must bypass proxies."""
    return is_loopback(host) or host in ("0.0.0.0", "::")
