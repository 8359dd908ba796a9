"""Prepares the address and the key with which hosts attach to a head, or the address for its clients."""

import contextlib
import dataclasses
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from repertory.actors.planning.plan import Plan
from repertory.actors.remote import sockets
from repertory.actors.remote.key import Key
from repertory.actors.serving import access
from repertory.core.errors import ConfigError, UsageError
from repertory.core.settings.endpoint import Endpoint


@contextlib.contextmanager
def listening(plan: Plan, resumed_key: Path | None = None, host: str | None = None) -> Iterator[Plan]:
    """Listens for hosts or clients while the block lasts, and gives the plan with that address and socket.

    The launcher holds the socket and hands it to each gateway, so the port is never free for another to take.

    Args:
        plan: The plan, which is given as it is if the run does not listen.
        resumed_key: The key file of a run that is being resumed.
        host: Where to listen, on a free port, if there is no `cluster.listen`. That address stays out of the
            config, since a resumed run may be placed elsewhere.

    Raises:
        ConfigError: The port is taken, or the key can be neither read nor made.
    """
    cluster = plan.config.cluster
    if external := plan.config.env.external:
        with access.listening(external) as (server_socket, url, warning):
            warnings = (*plan.warnings, warning) if warning else plan.warnings
            yield dataclasses.replace(plan, url=url, listener=server_socket.fileno(), warnings=warnings)
        return
    if not plan.max_attached:
        yield plan
        return
    if key_file := Path(cluster.key) if cluster.key else resumed_key:
        _require_usable_key(key_file)
    wanted = Endpoint.parse(cluster.listen) if cluster.listen else Endpoint(host or "127.0.0.1", 0)
    with sockets.listen_at(wanted) as listener:
        address = Endpoint(*listener.getsockname()[:2])
        yield dataclasses.replace(plan, listen=address, listener=listener.fileno())


def _require_usable_key(key_file: Path) -> None:
    """Refuses a key file that can be neither read nor made, and leaves nothing written."""
    try:
        if key_file.exists():
            Key.read(key_file)
        else:
            tempfile.TemporaryFile(dir=key_file.parent).close()
    except UsageError as error:
        raise ConfigError(f"cluster.key: {error}", "cluster.key") from None
    except OSError as error:
        raise ConfigError(f"cannot write the key {key_file}: {error.strerror}", "cluster.key") from None


def provide_key(plan: Plan) -> None:
    """Puts the key in the run directory, if the run listens.

    A resumed run keeps its key, so that its hosts can return.
    """
    if plan.listen and plan.config.cluster.key:
        Key.read_or_create(Path(plan.config.cluster.key)).write(plan.key_file)
    elif plan.listen:
        Key.read_or_create(plan.key_file)


def invitation(plan: Plan) -> str:
    """Returns the lines that say how a host or a client can reach the run, if it listens."""
    if plan.url:
        return f"\n\nwaiting for clients at {plan.url}, whose protocol is at {plan.url}/openapi.json"
    address = plan.public_address
    if not address:
        return ""
    attach = f"python -m actors.attach {shlex.quote(address)} --key cluster.key"
    copy = f"copy {shlex.quote(str(plan.key_file))} to"
    if others := plan.config.learner.hosts - 1:
        start = f"training starts when {others} more host(s) have joined"
        return f"\n\n{start}; {copy} each, and run there:\n  {attach} --learner"
    return f"\n\nto add collectors, {copy} another host, and run there:\n  {attach} --collectors 8"
