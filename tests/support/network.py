"""Hosts made of network namespaces, joined by a bridge in a namespace of its own. They reach nothing else."""

import contextlib
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def free_address():
    """Below the ports that the system hands out, so that it stays free."""
    for port in range(20_000 + 10 * (os.getpid() % 1000), 32_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"tcp://127.0.0.1:{port}"
    raise OSError("no port is free")


class Network:
    def __init__(self):
        """Raises `OSError` or `CalledProcessError` where namespaces cannot be made."""
        self._prefix, self._hosts, self._helpers = f"rep{uuid.uuid4().hex[:6]}", [], []
        self._switch = f"{self._prefix}-switch"
        _ip("netns", "add", self._switch)
        try:
            self._bridge("lan")
        except subprocess.CalledProcessError:
            self.close()
            raise

    def _link(self, *words):
        _ip("-n", self._switch, "link", *words)

    def _bridge(self, name):
        self._link("add", name, "type", "bridge")
        self._link("set", name, "up")

    def add(self, host, delay_ms=0):
        """Returns the words that run a command on that host. The delay applies in each direction."""
        self._hosts.append(host)
        space = f"{self._prefix}-{host}"
        _ip("netns", "add", space)
        self._link("add", f"v{host}", "type", "veth", "peer", "name", "eth0", "netns", space)
        self._link("set", f"v{host}", "master", self._delayed(host, delay_ms) if delay_ms else "lan", "up")
        _ip("-n", space, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _ip("-n", space, "link", "set", device, "up")
        return [
            "ip",
            "netns",
            "exec",
            space,
            "unshare",
            "--uts",
            "sh",
            "-c",
            'hostname "$0" && exec "$@"',
            host,
        ]

    def _delayed(self, host, milliseconds):
        """A bridge that reaches the others through `delay.py`."""
        self._bridge(f"b{host}")
        taps = f"near{host}", f"far{host}"
        for tap, bridge in zip(taps, (f"b{host}", "lan"), strict=True):
            _ip("-n", self._switch, "tuntap", "add", tap, "mode", "tap")
            self._link("set", tap, "master", bridge, "up")
        command = [sys.executable, "-I", Path(__file__).with_name("delay.py"), *taps, str(milliseconds)]
        self._helpers.append(subprocess.Popen(["ip", "netns", "exec", self._switch, *command]))
        return f"b{host}"

    def address(self, host):
        return f"10.77.0.{self._hosts.index(host) + 1}"

    def cut(self, host):
        """Its packets vanish, both ways, and neither end is told."""
        self._link("set", f"v{host}", "nomaster")

    def mend(self, host):
        self._link("set", f"v{host}", "master", "lan")

    def separate(self, host, other, *, apart=True):
        """Neither reaches the other any more, though both reach the rest. Or else they do again."""
        for one, two in ((host, other), (other, host)):
            nowhere = ["lladdr", "02:00:00:00:00:01", "nud", "permanent"] if apart else []
            verb = "replace" if apart else "delete"
            _ip("-n", f"{self._prefix}-{one}", "neigh", verb, self.address(two), "dev", "eth0", *nowhere)

    def close(self):
        for helper in self._helpers:
            helper.kill()
            helper.communicate()
        for space in (self._switch, *(f"{self._prefix}-{host}" for host in self._hosts)):
            subprocess.run(["ip", "netns", "delete", space], check=False, capture_output=True)
