"""Finds the IP addresses of other machines and of this one, and this one's name."""

import contextlib
import re
import socket

import psutil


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
