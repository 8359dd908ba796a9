"""Launches a run on a Ray cluster, in place of running its head on this machine.

This is the only way in to the modules that import Ray. It imports them late, so that a config that could not
work, or a Ray that is not installed, is reported first.
"""

import contextlib
import dataclasses
import importlib.util
import json
from pathlib import Path

from repertory.actors.on_ray.code_bundle import CodeBundle
from repertory.actors.on_ray.jobs import Ended, HeadJob
from repertory.actors.on_ray.resources import Demand
from repertory.actors.run_directory.directory import RunDirectory, write_json
from repertory.actors.runtime.output.streams import tell
from repertory.actors.session.session import Result, Session
from repertory.core.config.error_messages import located
from repertory.core.errors import ConfigError
from repertory.core.settings.config import Config


class RayLauncher:
    """Checks or runs a session on a node of a Ray cluster, in place of this machine."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def check(self) -> None:
        """Has a node that could hold the head make the plan and print it, without running it."""
        self._launch(check=True, profile=False)

    def run(self, profile: bool = False) -> Result:
        """Places the run, waits for it to end, and returns the head's result."""
        result = self._launch(check=False, profile=profile)
        assert result
        return result

    def _launch(self, *, check: bool, profile: bool) -> Result | None:
        session = self._session
        with session.preflight():
            try:
                with session.signals.installed():
                    _require_usable(session.loaded.config)
                    ended = self._place(self._head_job(check=check, profile=profile))
            except ConfigError as refusal:
                raise located(refusal, session.loaded.origins) from None
            except KeyboardInterrupt:  # Ray's waits turn an `Interrupted` into a plain `KeyboardInterrupt`.
                session.signals.raise_if_received()
                raise
        if ended.error:
            raise ended.error  # The head has already added its place in the config.
        return ended.result

    def _head_job(self, *, check: bool, profile: bool) -> HeadJob:
        """Returns the job that runs this session on a node, in the run directory that was chosen here."""
        session = self._session
        config = session.loaded.config
        resume = None
        if session.directory and session.resume:
            resume = session.directory.path
        elif session.directory:
            config = config.model_copy(update={"run_dir": str(session.directory.path)})
        return HeadJob(
            loaded=dataclasses.replace(session.loaded, config=config),
            resume=resume,
            cpus=Demand.of(config).head.cpus,
            quiet=session.quiet,
            check=check,
            profile=profile,
        )

    def _place(self, head_job: HeadJob) -> Ended:
        """Joins the cluster, runs the head and its Ray groups there, and returns how the head ended."""
        session = self._session
        config = session.loaded.config
        demand = Demand.of(config)
        bundle = CodeBundle.of(config)
        from repertory.actors.on_ray import cluster
        from repertory.actors.on_ray.placement import Placement

        # The signal handlers are installed again, since Ray takes SIGTERM for itself.
        with cluster.joined(), session.signals.installed():
            large_enough = demand.head_nodes(cluster.nodes(), growing=config.cluster.ray.autoscale)
            folder = session.directory.path if session.directory else Path("runs").absolute()
            head_nodes = cluster.nodes_that_see(folder, large_enough)
            if not session.quiet:
                tell(f"on Ray: {demand}\n")
            placement = Placement(head_job, demand, bundle, session.signals)
            ended = placement.run(head_nodes)
        if ended.result and ended.result.status == "stopped" and placement.failure:
            return Ended(_mark_failed(ended.result, placement.failure))
        return ended


def _require_usable(config: Config) -> None:
    """Raises `ConfigError` if Ray is not installed, or the head would have no room for the Ray groups."""
    if not importlib.util.find_spec("ray"):
        message = 'cluster.mode is ray, but Ray is not installed; run: pip install ".[ray]"'
        raise ConfigError(message, "cluster.mode")
    settings = config.cluster
    if settings.max_attached != "auto" and settings.max_attached < settings.ray_collectors:
        raise ConfigError(
            f"cluster.max_attached is {settings.max_attached}, but cluster.ray has {settings.ray_collectors}"
            " collectors",
            "cluster.max_attached",
        )


def _mark_failed(result: Result, failure: str) -> Result:
    """Records a Ray group's failure in the run's summary and status, and returns the result with it.

    The head could not do so, since it knows only that it was asked to stop.
    """
    directory = RunDirectory(result.run_dir)
    for path in (directory.summary, directory.status):
        with contextlib.suppress(OSError, ValueError):
            written = json.loads(path.read_bytes())
            write_json(path, written | {"status": "failed", "error": failure})
    return dataclasses.replace(result, status="failed", error=failure)
