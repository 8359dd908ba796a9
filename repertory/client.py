"""A client for `repertory serve`, and for a run with `env.external`.

It needs only the standard library, so you may copy this file to where Repertory is not installed.

    client = Client("http://127.0.0.1:8791")
    with client.start() as episode:
        action = episode.act(observation)
        action = episode.act(next_observation, reward=1.0)
        episode.end(last_observation, reward=0.0)
"""

from __future__ import annotations

import contextlib
import http.client
import json
import logging
import ssl
import time
import urllib.parse
import uuid
from collections.abc import Sequence
from typing import Any

__all__ = ["Client", "Episode", "RequestError", "RunEnded"]

_log = logging.getLogger(__name__)

_TRY_AGAIN = (408, 429, 502, 503, 504)
_ATTEMPT_SECONDS = 15  # A connection that is silent for so long is given up for a new one.
_QUIET_SECONDS = 3  # A longer wait for the server is logged.


class RequestError(ValueError):
    """The server refused a request, which then changed nothing.

    Attributes:
        status: The HTTP status.
        field: The part of the request that was at fault, such as `observation[2]`, or None.
    """

    def __init__(self, message: str, status: int = 400, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field


class RunEnded(Exception):
    """The run has been solved or has used up its budget, and wants no more episodes."""


def _plain(value: Any) -> Any:
    """Converts an array, a tensor or a NumPy scalar for JSON."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent; use numbers, lists, dicts or arrays")
    return value.tolist()


def _checked(answer: dict[str, Any]) -> dict[str, Any]:
    if answer.get("status") == 410:
        raise RunEnded(answer["error"])
    if "error" in answer:
        raise RequestError(answer["error"], answer["status"], answer.get("field"))
    return answer


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Client:
    """One connection to a server, which it makes again whenever that is needed. Give each thread its own.

    Args:
        url: The server's address, as it prints it.
        token: The server's secret, if it has one.
        cafile: A PEM file with the certificate to trust, if the system does not trust the server's.
        patience: For how many seconds to repeat a request while the server is away or full. After that,
            the request raises `ConnectionError`.
    """

    def __init__(
        self, url: str, token: str | None = None, *, cafile: str | None = None, patience: float = 300
    ) -> None:
        self._url = url.strip()
        parts = urllib.parse.urlsplit(self._url)
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise ValueError(f"the URL should be like http://127.0.0.1:8791, not {url!r}")
        self._prefix = parts.path.rstrip("/")
        self._patience = patience
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token.strip()}"
        seconds = min(max(patience, 1), _ATTEMPT_SECONDS)
        self._connection = http.client.HTTPConnection(parts.netloc, timeout=seconds)
        if parts.scheme == "https":
            tls = ssl.create_default_context(cafile=cafile)
            self._connection = http.client.HTTPSConnection(parts.netloc, timeout=seconds, context=tls)

    def act(self, observation: Any, *, mask: Any = None) -> Any:
        """Asks `repertory serve` for one action outside any episode, which suits a policy without a memory.

        Args:
            observation: The observation, or with several agents a dict of them by agent.
            mask: A flag for each choice, if the policy was trained with a mask.

        Returns:
            The action as numbers, lists and dicts, or a dict of them by agent.
        """
        return _checked(self._post("act", _given(observation=observation, mask=mask)))["action"]

    def start(self, *, score: bool | None = None, max_wait: float | None = None) -> Episode:
        """Starts an episode. If the server has no lane free, this waits for one.

        Args:
            score: With True, a run plays the episode greedily to score its policy, and does not train on it.
                With False it always trains on it. With None it decides, by whether a score is due.
            max_wait: For how many seconds answers may be held back when the learner falls behind. Give 0 if
                the simulator cannot wait. By default it is the run's `env.external.max_wait`.
        """
        return Episode(self, _given(score=score, max_wait=max_wait))

    def act_many(
        self,
        episodes: Sequence[Episode],
        observations: Sequence[Any],
        rewards: Sequence[Any] | None = None,
        *,
        masks: Sequence[Any] | None = None,
    ) -> list[Any]:
        """Does `Episode.act` for up to 1,024 episodes in one request, which is many times faster.

        Args:
            episodes: Different episodes of this server.
            observations: An observation for each.
            rewards: A reward for each.
            masks: A mask for each.

        Returns:
            The action for each episode. For one that the server refused, the list holds the `RequestError`,
                since the others have taken their step.
        """
        count = len(episodes)
        columns = [[None] * count if each is None else each for each in (observations, rewards, masks)]
        if any(len(column) != count for column in columns):
            raise ValueError(f"there should be a value for each of the {count} episodes")
        fields = [_given(observation=o, reward=r, mask=m) for o, r, m in zip(*columns)]  # noqa: B905
        pairs = list(zip(episodes, fields))  # noqa: B905 (Python 3.9 has no `strict`)
        for episode in episodes:
            if episode._in_doubt:
                episode._begin(resumed=True)
            episode._in_doubt = True
        calls = [{"call": "act", "body": episode._numbered(own)} for episode, own in pairs]
        whole = self._post("batch", {"calls": calls})
        for episode in episodes:
            episode._in_doubt = False
        answers = _checked(whole)["answers"]
        actions = []
        for (episode, own), answer in zip(pairs, answers):  # noqa: B905
            try:
                actions.append(episode._call("act", own, answer)["action"])
            except RequestError as error:
                actions.append(error)
        return actions

    def close(self) -> None:
        """Closes the connection. A later request opens it again."""
        self._connection.close()

    def _post(self, call: str, fields: dict[str, Any], *, once: bool = False) -> dict[str, Any]:
        """Sends a request until it gets an answer or a lasting refusal, and returns that."""
        body = json.dumps(fields, default=_plain).encode()
        began, pause, warned = time.monotonic(), 0.0, False
        while True:
            try:
                status, answer = self._exchange(call, body)
                if status not in _TRY_AGAIN:
                    return answer
                cause = answer["error"]
            except ssl.SSLCertVerificationError:
                raise
            except (OSError, http.client.HTTPException) as error:
                cause = repr(error)
            waited = time.monotonic() - began
            if once or (pause and waited >= self._patience):
                raise ConnectionError(f"{self._url} did not serve the request in {waited:.0f} s: {cause}")
            if waited > _QUIET_SECONDS and not warned:
                _log.warning("waiting up to %g s for %s: %s", self._patience, self._url, cause)
                warned = True
            time.sleep(pause)  # The first repeat is at once, since an idle connection may have been closed.
            pause = min(2 * pause + 0.01, 0.5)

    def _exchange(self, call: str, body: bytes) -> tuple[int, dict[str, Any]]:
        try:
            self._connection.request("POST", f"{self._prefix}/v1/{call}", body, self._headers)
            response = self._connection.getresponse()
            data = response.read()
        except BaseException:  # Even after Ctrl-C, the next request must not get this one's answer.
            self._connection.close()
            raise
        if response.getheader("Content-Type", "").startswith("application/json"):
            answer = json.loads(data)
            if response.status == 200 or "error" in answer:
                return response.status, answer
        return response.status, {
            "error": f"{self._url} answered {response.status} {response.reason}",
            "status": response.status,
        }


class Episode:
    """One episode, from `Client.start`. Its `with` block ends it as truncated, or abandons it on an error.

    If the server loses the episode, as it does in a restart, the episode goes on under a new name.

    With several agents, each observation, reward, mask, action and `info` is a dict by agent.

    Attributes:
        scoring: Whether the run plays it greedily to score the policy, rather than training on it.
    """

    def __init__(self, client: Client, options: dict[str, Any]) -> None:
        self._client = client
        self._options = options
        self._ended = self._in_doubt = False
        self._begin(resumed=False)

    def _begin(self, *, resumed: bool) -> None:
        name = uuid.uuid4().hex
        answer = self._client._post("start", {"episode": name, "resumed": resumed, **self._options})
        self.scoring: bool = _checked(answer)["scoring"]
        self._name, self._sequence = name, 0

    def act(
        self,
        observation: Any,
        reward: Any = None,
        *,
        mask: Any = None,
        action: Any = None,
        info: Any = None,
        state: Any = None,
        ended: dict[str, str] | None = None,
    ) -> Any:
        """Asks for the next action.

        Args:
            observation: What is observed now. With several agents, those that have an observation act.
            reward: The reward since this episode's last call.
            mask: A flag for each choice, if `env.external.mask` is true.
            action: An action of your own, which is logged and returned in place of the policy's.
            info: A dict with the numbers that `policy.keep_info` names.
            state: The global state, if a critic sees it.
            ended: For each agent that leaves the episode here, `"terminated"` or `"truncated"`.

        Returns:
            The action as numbers, lists and dicts.

        Raises:
            RequestError: The server refused the request. The episode can go on with a corrected one.
            RunEnded: The run wants no more episodes.
            ConnectionError: The server stayed away for longer than the client's patience.
        """
        fields = _given(observation=observation, reward=reward, mask=mask, action=action)
        return self._call("act", {**fields, **_given(info=info, state=state, ended=ended)})["action"]

    def reward(self, reward: Any) -> None:
        """Reports a reward between two actions. It also keeps a slow episode from timing out.

        Args:
            reward: What is added to the reward for the last action.
        """
        self._call("reward", {"reward": reward})

    def end(
        self,
        observation: Any = None,
        reward: Any = None,
        *,
        truncated: bool = False,
        info: Any = None,
        state: Any = None,
    ) -> None:
        """Ends the episode.

        Args:
            observation: The last observation. If a truncated episode lacks it, its last step is not stored.
            reward: The reward since this episode's last call.
            truncated: Whether the episode was cut short, as by a time limit, rather than reaching an end.
            info: A dict of numbers, each of which becomes a measure `info/<key>` of the episode.
            state: The last global state.
        """
        fields = _given(observation=observation, reward=reward, info=info, state=state)
        self._call("end", {**fields, "truncated": bool(truncated)})
        self._ended = True

    def __enter__(self) -> Episode:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._ended or error_type is RunEnded:
            return
        if not error_type:
            self.end(truncated=True)
            return
        self._ended = True
        with contextlib.suppress(ConnectionError):  # The server then lets it go by itself, in time.
            for _attempt in range(1 + self._in_doubt):  # The last call may have used up the first number.
                self._client._post("end", self._numbered({"abandoned": True}), once=True)
                self._sequence += 1

    def _numbered(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"episode": self._name, "sequence": self._sequence + 1, **fields}

    def _call(
        self, call: str, fields: dict[str, Any], answer: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Makes the episode's next call, unless a batch has brought its `answer`."""
        if answer is None and self._in_doubt:  # The server may or may not have counted the last call.
            answer = {"status": 404, "field": "episode"}
        self._in_doubt = True
        if answer is None or answer.get("status") in _TRY_AGAIN:
            answer = self._client._post(call, self._numbered(fields))
        while answer.get("status") == 404 and answer.get("field") == "episode":
            if call == "end":
                return {}
            self._begin(resumed=True)
            answer = self._client._post(call, self._numbered(fields))
        self._in_doubt = False
        _checked(answer)
        self._sequence += 1
        return answer
