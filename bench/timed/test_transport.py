import os
import select
import shutil
import signal

import numpy as np
import pytest
import zmq

from bench.inference.report import percentiles
from bench.inference.workload import Workload, measure
from repertory.actors.protocol.channel import Infer
from repertory.actors.protocol.messages import MESSAGES
from repertory.actors.protocol.training import Reloaded
from repertory.actors.runtime.messages import Address, Codec
from repertory.actors.runtime.system.versioned_buffer import VersionedBuffer
from repertory.actors.runtime.transport import Mailbox, socket_directory

NEAR, FAR = Address("near", 0), Address("far", 0)


def receive(mailbox):
    while True:
        if not mailbox.drained and (queued := list(mailbox.queued())):
            return queued[0][1]
        ready, _, _ = select.select([mailbox.express_descriptor, mailbox.queue_descriptor], [], [])
        if mailbox.express_descriptor in ready:
            return next(mailbox.express())[1]
        mailbox.drained = False


@pytest.mark.parametrize("message", [Reloaded(0), Infer(0, False)], ids=["zeromq", "express"])
def test_round_trip(benchmark, message):
    directory = socket_directory()
    if (child := os.fork()) == 0:
        try:
            mailbox = Mailbox(zmq.Context(), directory, FAR, Codec(MESSAGES))
            while True:
                mailbox.send(NEAR, receive(mailbox))
        finally:
            os._exit(1)
    context = zmq.Context()
    mailbox = Mailbox(context, directory, NEAR, Codec(MESSAGES))

    def round_trip():
        mailbox.send(FAR, message)
        return receive(mailbox)

    try:
        round_trip()
        assert benchmark(round_trip) == message
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        mailbox.close(NEAR)
        context.term()
        shutil.rmtree(directory)


@pytest.mark.parametrize("size", [20_000, 7_000_000], ids=["mlp", "cnn"])
def test_weights_published_and_read(benchmark, size):
    buffer, (weights, copy) = (
        VersionedBuffer(np.zeros(VersionedBuffer.nbytes(size), np.uint8)),
        np.ones((2, size), np.uint8),
    )

    def hand_over():
        buffer.publish(1, weights)
        return buffer.read(copy)

    assert benchmark(hand_over) == 1


@pytest.mark.parametrize("batch", [True, False])
def test_inference(benchmark, batch):
    samples = benchmark.pedantic(measure, ("repertory", Workload(batch=batch)))
    benchmark.extra_info |= percentiles(samples)
    assert len(samples.observer) == 8000
