"""Passes frames between two tap devices, each after a delay: `python delay.py TAP TAP MILLISECONDS`.

It works on kernels without netem. Frames stay as large as TCP made them, so that it costs little CPU time.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUMS_AND_SEGMENTS = 0x1 | 0x2 | 0x4


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTS)
    return tap


def main(near, far, seconds):
    with contextlib.suppress(PermissionError):  # A busy core would otherwise add to the delay.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    other, waiting, spare = {near: far, far: near}, collections.deque(), []
    while True:
        timeout = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
        for tap in select.select(list(other), [], [], timeout)[0]:
            buffer = spare.pop() if spare else bytearray(1 << 17)  # Fresh memory would cost page faults.
            waiting.append((time.monotonic() + seconds, other[tap], buffer, os.readv(tap, [buffer])))
        while waiting and waiting[0][0] <= time.monotonic():
            _, tap, buffer, length = waiting.popleft()
            os.write(tap, memoryview(buffer)[:length])
            spare.append(buffer)


if __name__ == "__main__":
    main(open_tap(sys.argv[1]), open_tap(sys.argv[2]), float(sys.argv[3]) / 1000)
