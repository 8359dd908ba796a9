"""Reads and writes the protocol's two encodings, JSON and msgpack, and words what is wrong with a body."""

import json
import re
from abc import ABC, abstractmethod
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from repertory.actors.serving.schema import LARGEST, MOST_CALLS

_Body = TypeVar("_Body")
_LONGEST_TEXT = 300


class Refusal(Exception):
    """The answer to a request that cannot be served. The request has then changed nothing.

    Args:
        status: The HTTP status.
        field: The part of the request that is at fault, if there is one.
        problem: What is wrong with it.
    """

    def __init__(self, status: int, field: str | None, problem: str) -> None:
        self.status = status
        self.field = field and _short(field)
        super().__init__(_short(f"{self.field}: {problem}" if field else problem))

    def body(self) -> dict[str, Any]:
        return {"error": str(self), "field": self.field, "status": self.status}


def _short(text: str) -> str:
    """Makes text safe to encode, and short. It may quote a client."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


class _BatchCall(msgspec.Struct, Generic[_Body], forbid_unknown_fields=True):
    call: Literal["start", "act", "reward", "end"]
    body: _Body


class _Batch(msgspec.Struct, Generic[_Body], forbid_unknown_fields=True):
    calls: Annotated[list[_BatchCall[_Body]], msgspec.Meta(max_length=MOST_CALLS)]


def _as_lists(value: Any) -> Any:
    return value.tolist()


class Encoding(ABC):
    """One encoding. A body is read in two steps, so that each call of a batch can be refused by itself."""

    media_type: str
    _batch: Any

    @abstractmethod
    def encode(self, answer: Any) -> bytes:
        """Encodes an answer, which may hold NumPy's arrays and scalars."""

    def parsed(self, body: bytes) -> Any:
        """Returns a body in the form that `typed` and `calls` take."""
        return body

    @abstractmethod
    def _convert(self, parsed: Any, kind: Any) -> Any: ...

    def typed(self, parsed: Any, kind: Any) -> Any:
        """Returns a body as a value of this type, or raises the `Refusal` that says why it is none."""
        try:
            return self._convert(parsed, kind)
        except msgspec.ValidationError as error:
            raise _mismatch(str(error)) from None
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None

    def calls(self, parsed: Any) -> list[tuple[str, Any]]:
        """Returns the kind and the parsed body of each call in a batch."""
        return [(each.call, each.body) for each in self.typed(parsed, self._batch).calls]

    def _unreadable(self, error: Exception) -> Refusal:
        if isinstance(error, RecursionError):
            return Refusal(400, "body", "it is nested too deeply")
        return Refusal(400, "body", f"it is not {self.media_type} ({error})")


class _Json(Encoding):
    media_type = "application/json"
    _batch = _Batch[Any]
    _encoder = msgspec.json.Encoder(enc_hook=_as_lists)

    def encode(self, answer: Any) -> bytes:
        return self._encoder.encode(answer)

    def parsed(self, body: bytes) -> Any:
        # msgspec would stop at a NaN, as many languages write it, without saying which field that is in.
        try:
            return json.loads(body or b"{}")
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None

    def _convert(self, parsed: Any, kind: Any) -> Any:
        return msgspec.convert(parsed, kind)


class _Msgpack(Encoding):
    media_type = "application/msgpack"
    _batch = _Batch[msgspec.Raw]
    _encoder = msgspec.msgpack.Encoder(enc_hook=_as_lists)

    def encode(self, answer: Any) -> bytes:
        return self._encoder.encode(answer)

    def _convert(self, parsed: Any, kind: Any) -> Any:
        return msgspec.msgpack.decode(parsed, type=kind)


JSON, MSGPACK = _Json(), _Msgpack()


def _mismatch(message: str) -> Refusal:
    """Turns msgspec's account of a value that does not fit its type into a refusal that names the field."""
    problem, _, where = message.partition(" - at `")
    path = where.rpartition("$")[2].strip(".`")
    if found := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", problem, re.DOTALL):
        path = f"{path}.{found[2]}" if path else found[2]
        problem = "it is missing" if found[1] == "missing required" else "there is no such field or agent"
    elif found := re.fullmatch(r"Expected `(array|bytes)` of length (?:[<>]= )?(\d+)", problem):
        unit = "bytes" if found[1] == "bytes" else "entries"
        problem = f"it has the wrong shape; it should have {found[2]} {unit}"
    elif re.fullmatch(r"Expected `float` [<>]= -?(1000000000000000.0|1e\+?15)", problem):
        problem = f"it is NaN, infinite, or beyond {LARGEST:g}"
    return Refusal(422, path or "body", problem[0].lower() + problem[1:].replace("`", ""))
