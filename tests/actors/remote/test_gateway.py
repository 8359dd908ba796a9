"""A real head, on loopback, and peers that do not behave."""

import contextlib
import dataclasses
import os
import signal
import socket
import threading
import time

import psutil
import pytest
import zmq

from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.shared_layout import SharedViews, regions
from repertory.actors.protocol import wire
from repertory.actors.protocol.channel import ChannelClosed, ChannelOpened, Fragment, Grant, Infer
from repertory.actors.protocol.link import Admit, Beat, Dismiss, Join, Leave, RequestOffer
from repertory.actors.protocol.training import Present
from repertory.actors.protocol.wire import Block
from repertory.actors.remote.head.gateway import Gateway
from repertory.actors.remote.key import Key
from repertory.actors.remote.sockets import ClientSocket, ServerSocket, listen_at
from repertory.actors.runtime.actor import Port, Timers
from repertory.actors.runtime.messages import Address, Notice
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.actors.session import listen_address
from repertory.actors.session.attachment import request_offer
from repertory.actors.session.signals import Signals
from repertory.core.config.load import load_config
from repertory.core.errors import UsageError
from repertory.core.settings.endpoint import Endpoint

HEAD = {"cluster.listen": "tcp://127.0.0.1:0", "collector.count": 1}


def expect(client, kind):
    while True:
        assert client.socket.poll(30_000), f"no {kind.__name__} came"
        if isinstance(message := wire.FROM_HEAD.decode(client.socket.recv())[0], kind):
            return message


def offer_of(address, key_file):
    with contextlib.ExitStack() as stack:
        return request_offer(address, key_file, Signals(), stack)[0]


def serve(key, host="127.0.0.1"):
    """Returns a server's socket, and its address."""
    listener = listen_at(Endpoint(host, 0))
    address = Endpoint(*listener.getsockname()[:2])
    return ServerSocket(listener.detach(), key, 1000, 10), address


def test_bad_peers_are_dropped_and_reported_while_the_run_goes_on(launch, closing):
    run = launch(HEAD)
    address, key_file = Endpoint.parse(run.address()), run.run_dir / "cluster.key"
    offer = offer_of(address, key_file)
    nan = b"\xff" * (2 * (5 * 8 + 8 + 4 + 8 + 1 + 8))

    def steps(blocks, env_steps=1, slot=0):
        return wire.encode(Fragment(0, slot, 0, [block.rows for block in blocks], env_steps, 1), blocks)

    cases = {
        "malformed": [b"\0\2\xc1"],
        "version 9": [b"\0\x09"],
        "malformed: Input data was truncated": [wire.encode(Beat()), b"a second frame"],
        "no ticket 5": [wire.encode(ChannelClosed(5))],
        "more collectors than it brought": [wire.encode(ChannelOpened(1, 0))],
        "another number of policies": [steps([])],
        "without a grant": [steps([Block(0, 0, b"")], slot=7)],
        "other rows than they should": [wire.encode(Fragment(0, 0, 0, [1], 1, 1), [Block(0, 0, b"")])],
        "counts more steps": [steps([Block(0, 0, b"")], env_steps=10**9)],
        "does not fit": [steps([Block(10**9, 1, b"1")])],
        "observation holds NaN": [steps([Block(2, len(nan), nan)])],
        "shorter than its rows": [wire.encode(Infer(0, True), [Block(2, 1, b"1")])],
        "RequestOffer came after Join": [wire.encode(RequestOffer())],
        "Present came after Join": [wire.encode(Present(0, "host", "127.0.0.1"))],
    }
    for number, (reason, frames) in enumerate(cases.items()):
        client = closing(ClientSocket(address, Key.read(key_file)))
        client.connect()
        client.send(Join(offer.launch, f"id{number}", f"bad{number}", 1, 0, True))
        client.send(ChannelOpened(0, 0))
        expect(client, Grant)
        client.socket.send_multipart(frames)
        dismissal = expect(client, Dismiss)
        assert dismissal.why == "refused" and reason in dismissal.text
        run.until_said(f"bad{number} is detached: {dismissal.text}")
    client.socket.send(bytes(10**7))  # ZeroMQ itself closes this connection
    with socket.create_connection(address) as plain:
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n" * 100)
    run.until_more(by=50)
    run.until(lambda: any(row.get("gateway/rejected") == len(cases) for row in run.metrics()))
    assert run.status()["restarts"] == 0

    # The launcher holds the port, so nothing can take it even while there is no gateway.
    psutil.Process(run.process.pid).suspend()
    os.kill(run.actor("gateway")["pid"], signal.SIGKILL)
    run.until(lambda: not any(each.name() == "gateway" for each in run.processes()))
    with pytest.raises(OSError, match="already in use"):
        socket.create_server(tuple(address))
    psutil.Process(run.process.pid).resume()
    assert offer_of(address, key_file).launch == offer.launch


class Alone(Port):
    """A gateway that reads and beats only when the test says so."""

    forget = offload = wait_for_jobs = watch = lambda *_: None

    def __init__(self, closing, key_file):
        self.now, self.notices = 0, []
        super().__init__(Address("gateway", 0), Timers(lambda: 0), Timers(lambda: self.now))
        config = load_config("cluster.yaml", HEAD | {"cluster.timeout": 600}).config
        with listen_address.listening(make_plan(config, probe(config), Machine(2, 2**40))) as plan:
            self.given = os.dup(plan.listener)
        self.plan = dataclasses.replace(plan, key_file=key_file)
        (arena := closing(Arena())).reserve(regions(self.plan).size)
        self.gateway = closing(Gateway(self, self.plan, SharedViews(self.plan, arena)))
        self.gateway.start()

    def send(self, to, message):
        if isinstance(message, Notice):
            self.notices.append(message.text)

    def beat(self):
        time.sleep(0.01)
        self.now += 1
        self.chores.fire()

    def next_notice(self):
        while not self.notices:
            self.gateway.work() if self.gateway.runnable else self.beat()
        return self.notices.pop(0)


@pytest.mark.parametrize(
    ("last_words", "reason"), [(Leave(), "it left"), (Beat(), "its connection was closed")]
)
def test_a_hosts_last_words_are_read_though_it_cannot_be_answered(closing, tmp_path, last_words, reason):
    key = Key.read_or_create(tmp_path / "key")
    head = Alone(closing, tmp_path / "key")
    with contextlib.closing(ClientSocket(head.plan.listen, key)) as client:
        client.connect()
        client.send(Join(head.plan.launch, "id", "brief", 1, 0, True))
        assert head.next_notice() == "brief attached 1 collector(s)"
        expect(client, Admit)
        client.send(Beat(notices=["news"]))
        client.send(last_words)
    for _ in range(20):
        head.beat()
    assert head.next_notice() == "on brief: news"
    assert head.next_notice().startswith(f"brief is detached: {reason}.")


@pytest.mark.parametrize("peer", ["another secret", "no encryption", "no authenticator", "the key"])
def test_only_a_peer_with_the_key_is_admitted(closing, peer):
    server, address = serve(key := Key.new())
    server, client = closing(server), ClientSocket(address, key)
    if peer == "another secret":  # it knows the head's public key, which CURVE alone would settle for
        client.socket.curve_publickey, client.socket.curve_secretkey = zmq.curve_keypair()
    elif peer == "no encryption":
        client.socket = client.socket.context.socket(zmq.DEALER)
    elif peer == "no authenticator":
        server._zap.stop()
    outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    monitor = client.socket.get_monitor_socket(outcomes)
    client.connect()
    client.send(RequestOffer())
    assert monitor.poll(30_000)
    assert bool(server.socket.poll(30_000 if peer == "the key" else 100)) == (peer == "the key")
    client.abandon()


def test_a_head_of_another_version_is_named(closing, tmp_path):
    server, address = serve(Key.read_or_create(tmp_path / "key"))
    closing(server)

    def answer():
        server.socket.poll(30_000)
        server.send(server.received()[0], b"\0\1")

    (thread := threading.Thread(target=answer)).start()
    with pytest.raises(UsageError, match="version 1 of the protocol"):
        offer_of(address, tmp_path / "key")
    thread.join()


@pytest.mark.parametrize(("known", "used"), [(["::1"], "::1"), (["::1", "127.0.0.1"], "127.0.0.1")])
def test_a_name_is_reached_whichever_kinds_of_address_it_has(closing, monkeypatch, known, used):
    look_up = socket.getaddrinfo

    def with_our_name(host, *arguments, **options):
        hosts = known if host == "head.invalid" else [host]
        return [entry for each in hosts for entry in look_up(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", with_our_name)
    server, address = serve(key := Key.new(), "head.invalid")
    server, client = closing(server), closing(ClientSocket(address._replace(host="head.invalid"), key))
    client.connect()
    client.send(RequestOffer())
    assert address.host == used and server.socket.poll(30_000)


def test_the_kernel_keeps_little_for_a_host_that_is_slow_to_read():
    """Its usual megabytes, for a thousand hosts, are more than it allows TCP, and it then drops packets."""
    with listen_at(Endpoint("127.0.0.1", 0)) as listener, socket.socket() as host:
        host.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        host.connect(listener.getsockname())
        listener.settimeout(10)
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
            assert connection.send(bytes(1 << 23), socket.MSG_DONTWAIT) < 250_000
