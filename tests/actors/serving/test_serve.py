"""`repertory serve` acts as `load_policy` does, whoever else is asking and whatever they send."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import hypothesis
import jsonschema
import msgspec
import numpy as np
import pytest
from hypothesis import strategies as st

import repertory
from repertory.actors.commands.serve import main as serve
from repertory.client import Client, RequestError
from repertory.core.checkpoints import file_format
from tests.support.clients import Raw, Served, playing
from tests.support.envs import SPACES
from tests.support.launch import ROOT

pytestmark = pytest.mark.xdist_group("serve")

ROUNDS = {"algorithm": "ppo", "rollout_steps": 64, "batch_size": 32, "lr": 0.02}
SEEN = {"action_mask": [1, 1, 0], "x": [0.5, 1, 2]}


def trained(folder, env, kwargs, policy, settings=None):
    config = {
        "run_dir": folder,
        "env": {"factory": f"tests.support.{env}", "kwargs": kwargs},
        "policy": policy,
        "evaluator": {"episodes": 0},
        "cluster": {"mode": "serial"},
        "stop": {"updates": 2},
    }
    run_dir = repertory.train(config, settings, quiet=True).run_dir
    checkpoint, rng = file_format.read(run_dir / "checkpoints/latest"), np.random.default_rng(0)
    for state in checkpoint.policies.values():  # Every input now matters, whatever was learned.
        for name, weights in state.weights.items():
            scale = 3 if name.startswith("memory") else 1
            weights[:] = (
                0
                if name.startswith("moments")
                else rng.normal(0, scale * weights.shape[-1] ** -0.5, weights.shape)
            )
    file_format.write(checkpoint, run_dir / "checkpoints/latest")
    return run_dir


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    policy = ROUNDS | {"scale_actions": True, "normalize_observations": True}
    return trained(
        tmp_path_factory.mktemp("hybrid"),
        "envs:Spaced",
        {"observation": "nested", "action": "hybrid"},
        policy,
    )


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    policy = ROUNDS | {
        "normalize_observations": True,
        "model": {"recurrent": "lstm", "memory": 4},
        "unroll_len": 4,
    }
    return trained(
        tmp_path_factory.mktemp("recurrent"),
        "envs:Spaced",
        {"observation": "masked", "action": "discrete"},
        policy,
    )


@pytest.fixture(scope="module")
def url(recurrent):
    limits = ("--max-request-bytes", 100_000)
    with contextlib.closing(Served(recurrent, *limits, prefix=("prlimit", "--nofile=200"))) as server:
        yield server.url
        server.process.send_signal(signal.SIGTERM)
        server.wait()
        assert server.output.count("\n") == 1, "a request made it print"


@pytest.fixture
def raw(url, closing):
    return closing(Raw(url))


def plain(value):
    return json.loads(json.dumps(value, default=lambda each: each.tolist()))


def episode_of(rng, length=12):
    masks = [rng.permutation([1, 1, 0]).astype(np.int8) for _ in range(length)]
    return [{"action_mask": mask, "x": rng.uniform(-5, 9, 3).astype(np.float32)} for mask in masks]


def actions_of(run, episode):
    policy = repertory.load_policy(run)
    return [policy.act(each) for each in episode]


def test_every_form_of_request_gets_the_loaded_policys_action(hybrid, closing):
    server, policy = closing(Served(hybrid)), repertory.load_policy(hybrid)
    (space := SPACES["nested"]).seed(0)
    observations = [space.sample() for _ in range(150)]
    wanted = [plain(policy.act(each)) for each in observations]
    assert len({json.dumps(each["move"]) for each in wanted}) > 20

    raw = closing(Raw(server.url))
    assert [raw.post("act", observation=each)["action"] for each in observations] == wanted
    packed = [
        plain(each) | {"z": {"b": int(each["z"]["b"]), "a": each["z"]["a"].tobytes()}}
        for each in observations
    ]
    calls = [{"call": "act", "body": {"observation": each}} for each in packed]
    calls.insert(7, {"call": "act", "body": {"observation": {}}})
    answers = raw.packed("batch", {"calls": calls})["answers"]
    assert answers.pop(7)["field"].startswith("observation.")
    assert [each["action"] for each in answers] == wanted
    assert raw.figure("batch_rows_sum") == 300 and raw.figure("batch_rows_count") == 151
    assert raw.figure('calls_total{call="act",status="200"}') == 300


def test_each_episode_has_its_own_memory(url, recurrent):
    rng = np.random.default_rng(0)
    episodes = [episode_of(rng) for _ in range(6)]
    wanted = [actions_of(recurrent, each) for each in episodes]
    forgetful = [[actions_of(recurrent, [each])[0] for each in episode] for episode in episodes[:2]]
    assert forgetful != wanted[:2], "the memory makes no difference"

    def played(observations):
        with contextlib.closing(Client(url)) as client, client.start() as episode:
            return [episode.act(each) for each in observations]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(played, episodes)) == wanted
    with contextlib.closing(Client(url)) as client:
        started = [client.start() for _ in episodes]
        assert (
            np.transpose([client.act_many(started, each) for each in zip(*episodes, strict=True)]).tolist()
            == wanted
        )


def test_a_repeated_request_counts_once(raw, recurrent):
    observations = episode_of(np.random.default_rng(1))
    assert (
        raw.post("start", episode="twice")
        == raw.post("start", episode="twice")
        == {"episode": "twice", "scoring": False}
    )
    actions = []
    for place, each in enumerate(observations):
        act = {"episode": "twice", "sequence": 2 * place + 1, "observation": plain(each), "reward": 1}
        report = {"episode": "twice", "sequence": 2 * place + 2, "reward": 0.5}
        first, again = raw.post("batch", calls=[{"call": "act", "body": act}] * 2)["answers"]
        assert first == again == raw.packed("act", act)
        assert raw.post("act", act | {"reward": 2})["field"] == "sequence", (
            "another request with the same number"
        )
        assert raw.post("reward", report) == raw.post("reward", report) == {}
        actions.append(first["action"])
    assert actions == actions_of(recurrent, observations)
    assert (
        raw.post("start", episode="twice")["status"]
        == raw.post("end", episode="twice", sequence=99)["status"]
        == 409
    )
    for _ in range(2):
        assert raw.post("end", episode="twice", sequence=25, reward=2) == {"return": 20, "length": 12}
    assert "has ended" in raw.post("reward", episode="twice", sequence=26)["error"]


@pytest.mark.parametrize(
    ("change", "status", "field"),
    [
        ({"observation": SEEN | {"x": [1, 2]}}, 422, "observation.x"),
        ({"observation": SEEN | {"x": [[1, 2, 3]] * 3}}, 422, "observation.x[0]"),
        ({"observation": SEEN | {"x": [1, float("nan"), 3]}}, 422, "observation.x[1]"),
        ({"observation": SEEN | {"x": [1, 2, 1e39]}}, 422, "observation.x[2]"),
        ({"observation": SEEN | {"x": [1, 2, "3"]}}, 422, "observation.x[2]"),
        ({"observation": SEEN | {"x": "AADAfwAAAAAAAAAA"}}, 422, "observation"),  # NaN, in base64
        ({"observation": {"x": [1, 2, 3]}}, 422, "observation.action_mask"),
        ({"observation": SEEN | {"action_mask": [0, 0, 0]}}, 422, "observation.action_mask"),
        ({"observation": SEEN | {"action_mask": [0, 2, 0]}}, 422, "observation.action_mask[1]"),
        ({"reward": float("-inf")}, 422, "reward"),
        ({"info": {"note": "\ud800"}}, 422, "info"),
        ({"rewrad": 1}, 422, "rewrad"),
        ({"mask": [1, 1, 1]}, 422, "mask"),
        ({"action": 1}, 422, "action"),  # the third choice, which the mask forbids
        ({"action": 2}, 422, "action"),
        ({"episode": "unknown"}, 404, "episode"),
        ({"episode": "a b"}, 422, "episode"),
        ({"episode": None, "sequence": None}, 422, "episode"),
        ({"sequence": None}, 422, "sequence"),
        ({"sequence": 3}, 409, "sequence"),
    ],
)
def test_a_bad_request_names_its_field_and_changes_nothing(raw, change, status, field):
    good = {"episode": raw.post("start")["episode"], "sequence": 1, "observation": SEEN, "reward": 1}
    refusal = raw.post("act", good | change)
    assert (refusal["status"], refusal["field"]) == (status, field) and refusal["error"].startswith(
        f"{field}: "
    )
    assert raw.post("act", good | {"action": 0}) == {"action": 0}
    assert raw.post("end", episode=good["episode"], sequence=2) == {"return": 1, "length": 1}


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from([*SEEN, "call", "body", "\0é"]), inner, max_size=3)
    ),
    max_leaves=6,
)
FIELDS = st.sampled_from(
    [
        "episode",
        "sequence",
        "observation",
        "reward",
        "mask",
        "action",
        "info",
        "state",
        "ended",
        "truncated",
        "score",
        "max_wait",
        "calls",
    ]
)


def test_fuzzed_requests_get_answers_that_the_description_allows(raw):
    description = raw.get("/openapi.json")

    def conforms(path, part, value):
        place = description["paths"][path]["post"]
        place = place[part] if part == "requestBody" else place["responses"][part]
        schema = place["content"]["application/json"]["schema"] | {"components": description["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    @hypothesis.settings(max_examples=int(os.environ.get("FUZZED_REQUESTS", 150)))
    @hypothesis.given(
        st.sampled_from(["start", "act", "reward", "end", "batch"]),
        st.dictionaries(FIELDS, VALUES, max_size=2),
        st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=3)), max_size=2),
    )
    def send(call, changes, damage):
        numbered = {"episode": raw.post("start")["episode"], "sequence": 1}
        act = numbered | {"observation": SEEN}
        body = {"start": {}, "act": act, "batch": {"calls": [{"call": "act", "body": act}]}}.get(
            call, numbered
        ) | changes
        answer = raw.post(call, body)
        assert (
            conforms(f"/v1/{call}", "default" if "error" in answer else "200", answer)
            and answer.get("status", 0) < 500
        )
        assert "error" in answer or call == "batch" or conforms(f"/v1/{call}", "requestBody", body)
        assert changes or "error" not in answer
        for sender, data in (
            (raw.post, json.dumps(body).encode()),
            (raw.packed, msgspec.msgpack.encode(body)),
        ):
            for place, noise in damage:
                data = data[: place % len(data)] + noise + data[place % len(data) + 1 :] or b" "
            assert sender(call, data).get("status", 0) < 500

    send()
    assert raw.get("/health")["status"] == "ok"


def test_size_and_nesting_are_limited(raw, url, closing):
    assert raw.post("act", b" " * 100_001)["status"] == 413
    assert closing(Raw(url)).send("POST", "/v1/act", iter([b" " * 60_000] * 2))[0] == 413  # in chunks
    raw = closing(Raw(url))
    assert "nested too deeply" in raw.post("act", b"[" * 90_000)["error"]
    assert (
        "nested too deeply"
        in raw.packed("batch", b"\x81\xa5calls\x91\x81\xa4body" + b"\x91" * 90_000)["error"]
    )
    four_billion_entries = b"\x81\xa4info\x81\xa1a\xdd\xff\xff\xff\xff"
    assert raw.packed("act", four_billion_entries)["status"] == 400
    assert raw.post("batch", calls=[{"call": "start", "body": {}}] * 1025)["field"] == "calls"
    assert raw.post("act", b'{"\\ud800": 1}')["status"] in (400, 422)


def test_slow_clients_and_silent_episodes_are_let_go(hybrid, closing):
    server = closing(Served(hybrid, "--request-timeout", 1, "--episode-timeout", 1))
    url = server.url
    closing(Raw(url)).post("start", episode="silent")
    beginnings = [
        b"",
        b"POST /v1/act HTTP/1.1\r\nHost: lo",
        b"POST /v1/act HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
        b"\x16\x03junk\r\n\r\n",
    ]
    slow = [
        closing(socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=20))
        for _ in beginnings
    ]
    for each, beginning in zip(slow, beginnings, strict=True):
        each.sendall(beginning)
    assert "episode" in closing(Raw(url)).post("start")
    assert [each.recv(12)[9:] for each in slow] == [b"", b"", b"408", b"400"]
    server.until(lambda: closing(Raw(url)).figure("abandoned_episodes_total") == 2)
    assert closing(Raw(url)).post("reward", episode="silent", sequence=1)["status"] == 404
    assert server.output.count("\n") == 1, "a request made it print"


def test_connections_beyond_the_limit_on_open_files_are_closed(url, raw):
    assert "episode" in raw.post("start")
    address = "127.0.0.1", int(url.rpartition(":")[2])
    with contextlib.ExitStack() as stack:
        *_, last = (stack.enter_context(socket.create_connection(address, timeout=20)) for _ in range(100))
        with contextlib.suppress(ConnectionError):
            last.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert last.recv(12) == b""
    with contextlib.closing(Client(url)) as client:
        assert not client.start().scoring


def test_a_web_page_cannot_reach_a_server_without_a_token(raw):
    assert raw.send("POST", "/v1/start", "{}", Origin="http://example.test")[0] == 403
    assert raw.send("GET", "/metrics", Host="example.test")[0] == 403
    assert [raw.send("GET", path)[0] for path in ("/v1/act", "/nowhere", "/health")] == [405, 404, 200]


def test_a_new_checkpoint_is_taken_up_without_dropping_a_request(hybrid, recurrent, closing):
    later = shutil.copytree(hybrid, Path("later").absolute())
    repertory.train(later, {"stop.updates": 4}, resume=True, quiet=True)
    (space := SPACES["nested"]).seed(0)
    observation, live = space.sample(), Path("live").absolute()
    old, new = (plain(repertory.load_policy(each).act(observation)) for each in (hybrid, later))
    shutil.copy(hybrid / "checkpoints/latest", live)
    server, answers = closing(Served(live)), [[], []]

    def asking(own):
        raw = closing(Raw(server.url))  # Unlike a `Client`, it would not hide a failure by repeating.
        return lambda _: own.append(raw.post("act", observation=observation)["action"])

    with playing(server.url, *map(asking, answers)):
        server.until(lambda: all(answers))
        live.write_bytes(b"half a file")
        server.until_said("is damaged")
        shutil.copy(recurrent / "checkpoints/latest", live)
        server.until_said("other agents or spaces")
        assert {json.dumps(each) for own in answers for each in own} == {json.dumps(old)}
        shutil.copy(later / "checkpoints/latest", live)
        server.until(lambda: all(own[-1] == new for own in answers))
    assert old != new and all(
        own == [old] * own.index(new) + [new] * (len(own) - own.index(new)) for own in answers
    )
    assert closing(Raw(server.url)).get("/health")["updates"] == 4


def test_several_policies_over_tls_with_a_token(closing):
    policies = {"policies": {"red": {"agents": "red_*"}, "blue": {"agents": "blue"}}}
    run = trained(Path("run").absolute(), "games:Signals", {}, ROUNDS, policies)
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:prime256v1",
            "-nodes",
            "-keyout",
            "key.pem",
            "-out",
            "certificate.pem",
            "-subj",
            "/CN=test",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
        ],
        check=True,
        capture_output=True,
    )
    Path("token").write_bytes(b"\xef\xbb\xbfsixteen-letters!\r\n")
    files = ("--token-file", "token", "--certificate", "certificate.pem", "--private-key", "key.pem")
    url = closing(Served(run, *files, "--max-episodes", 1)).url
    client = closing(Client(url, "sixteen-letters!", cafile="certificate.pem", patience=0.1))
    policy = repertory.load_policy(run, name="*")
    for seen in ({"red_0": 0, "red_1": 1, "blue": 2}, {"blue": 0}, {"red_1": 0, "blue": 1}):
        assert client.act(seen) == policy.act(seen)
    with pytest.raises(RequestError, match="observation.green: there is no such field or agent"):
        client.act({"green": 0})
    with client.start(), pytest.raises(ConnectionError, match="which is the limit"):
        client.start()
    for token in (None, "sixteen-letters?"):
        with pytest.raises(RequestError, match="Authorization"):
            closing(Client(url, token, cafile="certificate.pem")).act({"blue": 0})
    with pytest.raises(ssl.SSLCertVerificationError):
        closing(Client(url, "sixteen-letters!")).act({"blue": 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--host 0.0.0.0", "--token-file must name a file with a secret"),
        ("--token-file short", "16 to 1024 ASCII characters"),
        ("--token-file absent", "cannot read"),
        ("--certificate short", "should be PEM files"),
        ("--private-key short", "should have a certificate"),
        ("--port 70000", "--host or --port should"),
        ("--episode-timeout 0", "--episode-timeout should be greater than 0"),
        ("--port 0", "there is no checkpoint"),
    ],
)
def test_a_server_that_would_be_unsafe_or_useless_does_not_start(arguments, message, capsys):
    Path("short").write_text("secret")
    assert serve(["nothing", *arguments.split()]) == 2 and message in capsys.readouterr().err


def test_an_episode_goes_on_after_a_call_whose_outcome_is_unknown(url, closing, monkeypatch):
    client = closing(Client(url))
    episode, exchange = client.start(), client._exchange

    def interrupted(*request):
        exchange(*request)
        raise KeyboardInterrupt

    for act in (episode.act, lambda seen: client.act_many([episode], [seen])[0]):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(client, "_exchange", interrupted)
            act(SEEN)
        assert act(SEEN | {"action_mask": [0, 0, 1]}) == 1


def test_the_client_needs_only_the_standard_library(url):
    shutil.copy(ROOT / "repertory/client.py", "client.py")
    program = f"import sys; sys.path.append('.'); import client; print(client.Client({url!r}).start().act({SEEN}, action=-1))"
    assert (
        subprocess.run([sys.executable, "-I", "-S", "-c", program], capture_output=True, text=True).stdout
        == "-1\n"
    )
