"""Where a server listens, and who may reach it: its socket, its token and its certificate."""

import contextlib
import re
import socket
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from repertory.actors.runtime.system import addresses
from repertory.core.errors import ConfigError
from repertory.core.settings.endpoint import Endpoint
from repertory.core.settings.external import ServerSettings

_SHORTEST_TOKEN = 16
_LONGEST_TOKEN = 1024
_KEYS = {name: f"env.external.{name}" for name in ServerSettings.model_fields}


class Credentials(NamedTuple):
    """The token that clients must show, and the context for TLS, where there are such."""

    token: bytes | None
    tls: ssl.SSLContext | None

    @classmethod
    def read(cls, settings: ServerSettings, names: Mapping[str, str] = _KEYS) -> "Credentials":
        """Reads the files that the settings name. `names` is what an error calls each setting."""
        token = _token(Path(settings.token_file), names["token_file"]) if settings.token_file else None
        if not settings.certificate:
            return cls(token, None)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # With no password at all, OpenSSL would ask for one at the terminal.
            tls.load_cert_chain(settings.certificate, settings.private_key, password="")
        except OSError as error:
            raise ConfigError(
                f"{names['certificate']} and {names['private_key']} should be PEM files with a certificate"
                f" and its unencrypted key: {error.strerror}",
                names["certificate"],
            ) from None
        return cls(token, tls)


def _token(path: Path, name: str) -> bytes:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            token = file.read(2 * _LONGEST_TOKEN).strip()
    except OSError as error:
        raise ConfigError(f"{name}: cannot read {path}: {error.strerror}", name) from None
    if not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},{_LONGEST_TOKEN}}}", token):
        raise ConfigError(
            f"{name}: {path} should hold one word of {_SHORTEST_TOKEN} to {_LONGEST_TOKEN} ASCII characters,"
            " as `openssl rand -hex 32` prints, saved as UTF-8",
            name,
        )
    return token.encode()


class Listening(NamedTuple):
    """A socket that listens, the URL at which clients reach it, and any warning about it."""

    listener: socket.socket
    url: str
    warning: str | None


@contextlib.contextmanager
def listening(settings: ServerSettings, names: Mapping[str, str] = _KEYS) -> Iterator[Listening]:
    """Listens for as long as the block lasts, once it has checked that a server could start and is safe."""
    credentials = Credentials.read(settings, names)
    wanted = Endpoint.parse(settings.listen)
    local = addresses.is_loopback(wanted.host)
    if not (local or credentials.token):
        message = (
            f"other machines can reach {wanted.host}, so {names['token_file']} must name a file with a secret"
        )
        raise ConfigError(message, names["listen"])
    try:
        listener = addresses.listen_at(wanted.host, wanted.port)
    except OSError as error:
        message = f"cannot listen on {settings.listen}: {error.strerror}; choose another {names['listen']}"
        raise ConfigError(message, names["listen"]) from None
    with listener:
        # Connections inherit this. The kernel then drops a client that does not read its answers.
        milliseconds = max(round(1000 * settings.request_timeout), 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        host = socket.gethostname() if wanted.is_wildcard else wanted.host
        address = str(Endpoint(host, listener.getsockname()[1])).removeprefix("tcp")
        warning = f"without {names['certificate']}, the token and all data cross the network unencrypted"
        scheme = "https" if credentials.tls else "http"
        yield Listening(listener, scheme + address, None if local or credentials.tls else warning)
