"""A real head, on loopback, and peers that do not behave."""

import contextlib
import dataclasses
import socket
import threading
import time

import pytest
import zmq

from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.shared_layout import SharedViews, regions
from repertory.actors.protocol import wire
from repertory.actors.remote.head.gateway import Gateway
from repertory.actors.remote.key import Key
from repertory.actors.remote.sockets import ClientSocket, ServerSocket, resolve_listen_address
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
LOOPBACK = Endpoint("127.0.0.1", 0)


def expect(client, kind):
    while True:
        assert client.socket.poll(30_000), f"no {kind.__name__} came"
        if isinstance(packet := wire.FROM_HEAD.decode(client.socket.recv()), kind):
            return packet


def test_bad_peers_are_dropped_and_reported_while_the_run_goes_on(launch, closing):
    run = launch(HEAD)
    address, key_file = Endpoint.parse(run.address()), run.run_dir / "cluster.key"
    offer = request_offer(address, key_file, Signals())
    nan = b"\xff" * (2 * (5 * 8 + 8 + 4 + 8 + 1 + 8))
    cases = {
        "malformed": [b"\0\1\xc1"],
        "version 9": [b"\0\x09"],
        "malformed: Input data was truncated": [wire.encode(wire.Beat()), b"a second frame"],
        "no ticket 5": [wire.encode(wire.CloseChannel(5))],
        "more collectors than it brought": [wire.encode(wire.OpenChannel(1))],
        "another number of policies": [wire.encode(wire.Steps(0, 0, 1, 1, []))],
        "counts more steps": [wire.encode(wire.Steps(0, 0, 10**9, 1, [wire.Block(0, 0, b"")]))],
        "does not fit": [wire.encode(wire.Steps(0, 0, 1, 1, [wire.Block(10**9, 1, b"1")]))],
        "observation holds NaN": [wire.encode(wire.Steps(0, 0, 1, 1, [wire.Block(2, len(nan), nan)]))],
        "shorter than its rows": [wire.encode(wire.Ask(0, [wire.Block(2, 1, b"1")]))],
        "came after Join": [wire.encode(wire.RequestOffer())],
    }
    for number, (reason, frames) in enumerate(cases.items()):
        client = closing(ClientSocket(address, Key.read(key_file)))
        client.connect()
        client.send(wire.Join(offer.launch, f"id{number}", f"bad{number}", 1, 0, True))
        client.send(wire.OpenChannel(0))
        expect(client, wire.Work)
        client.socket.send_multipart(frames)
        dismissal = expect(client, wire.Dismiss)
        assert dismissal.why == "refused" and reason in dismissal.text
        run.until_said(f"bad{number} is detached: {dismissal.text}")
    client.socket.send(bytes(10**7))  # ZeroMQ itself closes this connection
    with socket.create_connection(address) as plain:
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n" * 100)
    run.until_more(by=50)
    run.until(lambda: any(row.get("gateway/rejected") == len(cases) for row in run.metrics()))
    assert run.status()["restarts"] == 0


class Alone(Port):
    """A gateway that reads and beats only when the test says so."""

    forget = offload = wait_for_jobs = watch = lambda *_: None

    def __init__(self, closing, key_file):
        self.now, self.notices = 0, []
        super().__init__(Address("gateway", 0), Timers(lambda: 0), Timers(lambda: self.now))
        config = load_config("cluster.yaml", HEAD | {"cluster.timeout": 600}).config
        plan = listen_address.with_listen_address(make_plan(config, probe(config), Machine(2, 2**40)))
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
    ("last_words", "reason"), [(wire.Leave(), "it left"), (wire.Beat(), "its connection was closed")]
)
def test_a_hosts_last_words_are_read_though_it_cannot_be_answered(closing, tmp_path, last_words, reason):
    key = Key.read_or_create(tmp_path / "key")
    head = Alone(closing, tmp_path / "key")
    with contextlib.closing(ClientSocket(head.plan.listen, key)) as client:
        client.connect()
        client.send(wire.Join(head.plan.launch, "id", "brief", 1, 0, True))
        assert head.next_notice() == "brief attached 1 collector(s)"
        expect(client, wire.Admit)
        client.send(wire.Beat(notices=["news"]))
        client.send(last_words)
    for _ in range(20):
        head.beat()
    assert head.next_notice() == "on brief: news"
    assert head.next_notice().startswith(f"brief is detached: {reason}.")


@pytest.mark.parametrize("peer", ["another secret", "no encryption", "no authenticator", "the key"])
def test_only_a_peer_with_the_key_is_admitted(closing, peer):
    key, address = Key.new(), resolve_listen_address(LOOPBACK)
    server, client = closing(ServerSocket(address, key, 1000, 10)), ClientSocket(address, key)
    if peer == "another secret":  # it knows the head's public key, which CURVE alone would settle for
        client.socket.curve_publickey, client.socket.curve_secretkey = zmq.curve_keypair()
    elif peer == "no encryption":
        client.socket = client.socket.context.socket(zmq.DEALER)
    elif peer == "no authenticator":
        server._zap.stop()
    outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    monitor = client.socket.get_monitor_socket(outcomes)
    client.connect()
    client.send(wire.RequestOffer())
    assert monitor.poll(30_000)
    assert bool(server.socket.poll(30_000 if peer == "the key" else 100)) == (peer == "the key")
    client.abandon()


def test_a_head_of_another_version_is_named(closing, tmp_path):
    key, address = Key.read_or_create(tmp_path / "key"), resolve_listen_address(LOOPBACK)
    server = closing(ServerSocket(address, key, 1000, 10))

    def answer():
        server.socket.poll(30_000)
        server.send(server.received()[0], b"\0\2")

    (thread := threading.Thread(target=answer)).start()
    with pytest.raises(UsageError, match="version 2 of the protocol"):
        request_offer(address, tmp_path / "key", Signals())
    thread.join()
