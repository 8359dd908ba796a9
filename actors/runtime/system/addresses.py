"""Finds the IP addresses of other machines and of this one, and this one's name."""

import contextlib
import ipaddress
import os
import re
import socket

import psutil

_BACKLOG = 4096  # connections that may wait to be accepted, as when all hosts come back at once


def host_name() -> str:
    """Returns this machine's name, in at most 64 characters that are safe to show anywhere."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", socket.gethostname())[:64] or "host"


def resolved(host: str) -> str:
    """Returns a host's IPv4 address, or else its IPv6 address. Raises `OSError` if it has neither."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:  # The name has an empty or an overlong part.
        raise OSError(0, str(error)) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family(address: str) -> socket.AddressFamily:
    """Returns the family of an IP address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(host: str) -> bool:
    """Says whether a host's name or address stands for this machine alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen_at(host: str, port: int) -> socket.socket:
    """Returns a socket that listens there, and does not block. Raises `OSError`, with a plain `strerror`."""
    try:
        address = resolved(host)
        both = address == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            (address, port), family=family(address), backlog=_BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        raise OSError(
            0, os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        ) from None
    listener.setblocking(False)
    return listener


def own_address_toward(host: str) -> str:
    """Returns the address from which this machine reaches a host, without sending it anything."""
    address = resolved(host)
    with socket.socket(family(address), socket.SOCK_DGRAM) as trial:
        trial.connect((address, 9))
        return str(trial.getsockname()[0])


def own_address_on(interface: str) -> str | None:
    """Returns the address of this machine's interface, which is given by its name or by that address."""
    for name, entries in psutil.net_if_addrs().items():
        usable = [each for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]
        for entry in sorted(usable, key=lambda each: (each.family != socket.AF_INET, "%" in each.address)):
            if interface in (name, entry.address):
                return entry.address
    with contextlib.suppress(OSError, ValueError), socket.socket(family(interface)) as trial:
        socket.inet_pton(trial.family, interface)
        trial.bind((interface, 0))  # Loopback has many addresses besides the one that it lists.
        return None if interface in ("0.0.0.0", "::") else interface
    return None
