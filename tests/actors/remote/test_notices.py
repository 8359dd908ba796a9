from hypothesis import given
from hypothesis import strategies as st

from repertory.actors.protocol import wire
from repertory.actors.protocol.link import Beat, Join
from repertory.actors.remote.head.attached_hosts import AttachedHost
from repertory.actors.remote.head.host_news import HostNews
from repertory.actors.remote.host.notice_queue import NoticeQueue


def ends():
    return NoticeQueue(), AttachedHost(b"", Join("launch", "id", "host", 1, 0, True))


def beat(queue):
    return wire.FROM_HOST.decode(wire.encode(Beat(notices=queue.oldest(), noticed=queue.first)))[0]


def drain(queue, host):
    while queue.oldest():
        yield from host.new_notices(beat(queue))
        queue.acknowledge(host.noticed)


@given(st.lists(st.sampled_from(["add", "add", "beat", "answer"]), min_size=20, max_size=100))
def test_each_notice_is_shown_once_and_in_order_whichever_beats_arrive(events):
    (queue, host), added, shown = ends(), [], []
    for event in events:
        if event == "add":
            added.append(str(len(added)))
            queue.add(added[-1])
        elif event == "beat":
            shown += host.new_notices(beat(queue))
        else:
            queue.acknowledge(host.noticed)
    assert [*shown, *drain(queue, host)] == added


def test_a_flood_keeps_the_newest_notices_and_the_end_of_a_long_one():
    queue, host = ends()
    for text in [*map(str, range(999)), "a" + "b" * 10_000]:
        queue.add(text)
    assert list(drain(queue, host)) == [*map(str, range(744, 999)), "b" * 10_000]


def test_news_of_hundreds_of_hosts_is_summed_up():
    news = HostNews((told := []).append)
    for number in range(500):
        news.tell(f"host{number} attached", "attached")
    news.beat()
    news.tell("host7 is detached", "were detached")
    assert told[31:] == [
        "host31 attached",
        "468 more host(s) attached; logs/gateway.log has each",
        "host7 is detached",
    ]
