import select
import shutil

import zmq

from repertory.actors.protocol.channel import Infer
from repertory.actors.protocol.messages import MESSAGES
from repertory.actors.runtime.messages import Address, Codec
from repertory.actors.runtime.transport import Mailbox, socket_directory


def test_express_messages_that_cannot_go_as_datagrams_still_arrive_in_order(tmp_path, monkeypatch):
    """One is sent before its reader exists, and the rest overflow the datagram queue."""
    (long := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))  # too long for a socket's path
    context, directory, near, far = zmq.Context(), socket_directory(), Address("near", 0), Address("far", 0)
    sender = Mailbox(context, directory, near, Codec(MESSAGES))
    sender.send(far, Infer(0, False))
    reader = Mailbox(context, directory, far, Codec(MESSAGES))
    for channel in range(1, 3000):
        sender.send(far, Infer(channel, False))
    arrived, datagrams = [], 0
    while len(arrived) < 3000:
        timeout = 20 if reader.drained else 0
        ready, _, _ = select.select([reader.express_descriptor, reader.queue_descriptor], [], [], timeout)
        assert ready or not reader.drained, "some were lost"
        if reader.express_descriptor in ready:
            arrived += reader.express()
            datagrams += 1
        arrived += reader.queued()
    assert 0 < datagrams < 2999
    assert [message.channel for _, message in arrived] == list(range(3000))
    for mailbox in (sender, reader):
        mailbox.close(near)
    context.term()
    shutil.rmtree(directory)


def test_a_mailbox_whose_files_were_removed_keeps_what_it_had_and_can_be_reached_again(request):
    context, directory, far = zmq.Context(), socket_directory(), Address("far", 0)
    request.addfinalizer(lambda: context.destroy(linger=0))
    reader, old = (Mailbox(context, directory, at, Codec(MESSAGES)) for at in (far, Address("old", 0)))
    old.send(far, Infer(0, False))
    shutil.rmtree(directory)
    reader.rebind()
    new = Mailbox(context, directory, Address("new", 0), Codec(MESSAGES))
    old.send(far, Infer(1, False))
    new.send(far, Infer(2, False))
    old.send(far, Infer(3, False))
    queued = []
    while len(queued) < 2:
        assert not reader.drained or select.select([reader.queue_descriptor], [], [], 20)[0], "some were lost"
        queued += reader.queued()
    assert sorted(message.channel for _, message in queued) == [0, 1]
    assert [next(reader.express())[1].channel for _ in range(2)] == [2, 3], "the fast way is open again"
    assert directory.stat().st_mode & 0o777 == 0o700
    for mailbox in (reader, old, new):
        mailbox.close(Address("nobody", 0))
    shutil.rmtree(directory)
