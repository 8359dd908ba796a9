"""What `launch` does in place of running the head itself. The only way in to the modules that import Ray."""

import contextlib
import dataclasses
import importlib.util
import json
from pathlib import Path

from actors.on_ray.jobs import Head
from actors.on_ray.resources import Demand
from actors.on_ray.shipment import Shipment
from actors.run.directory import RunDirectory, write_json
from actors.run.session import Result
from actors.run.signals import Interrupted, Signals
from actors.runtime.output.streams import tell
from core.config.explain import located
from core.config.load import Loaded
from core.errors import ConfigError


@dataclasses.dataclass
class Launcher:
    loaded: Loaded
    directory: RunDirectory | None
    signals: Signals
    resume: bool
    quiet: bool

    def check(self) -> None:
        self._launch(check=True, profile=False)

    def run(self, profile: bool) -> Result:
        result = self._launch(check=False, profile=profile)
        assert result
        return result

    def _launch(self, *, check: bool, profile: bool) -> Result | None:
        try:
            with self.signals.installed():
                head = self._head(check, profile)
                result, error = self._place(head)
        except ConfigError as refusal:
            raise located(refusal, self.loaded.origins) from None
        except KeyboardInterrupt:  # Ray's waits turn ours into a plain one
            if self.signals.received:
                raise Interrupted(self.signals.received) from None
            raise
        if error:
            raise error  # which the head has located
        return result

    def _head(self, check: bool, profile: bool) -> Head:
        config, directory = self.loaded.config, self.directory
        settings = config.cluster
        if not importlib.util.find_spec("ray"):
            message = 'cluster.mode is ray, but Ray is not installed; run: pip install ".[ray]"'
            raise ConfigError(message, "cluster.mode")
        if settings.max_attached != "auto" and settings.max_attached < settings.placed:
            raise ConfigError(
                f"cluster.max_attached is {settings.max_attached}, but cluster.ray has {settings.placed}"
                " collectors",
                "cluster.max_attached",
            )
        if directory and not self.resume:
            config = config.model_copy(update={"run_dir": str(directory.path)})
        loaded = dataclasses.replace(self.loaded, config=config)
        resume = directory.path if directory and self.resume else None
        return Head(loaded, resume, Demand.of(config).head.cpus, self.quiet, check, profile)

    def _place(self, head: Head) -> tuple[Result | None, Exception | None]:
        config = self.loaded.config
        demand, shipment = Demand.of(config), Shipment.of(config)
        from actors.on_ray import cluster
        from actors.on_ray.placement import Placement

        with cluster.joined(), self.signals.installed():  # again, since Ray takes SIGTERM for itself
            berths = demand.berths(cluster.nodes(), growing=config.cluster.ray.autoscale)
            berths = cluster.sharing(
                self.directory.path if self.directory else Path("runs").absolute(), berths
            )
            if not self.quiet:
                tell(f"on Ray: {demand}\n")
            placement = Placement(head, demand, shipment, self.signals)
            ended = placement.run(berths)
        if ended.result and ended.result.status == "stopped" and placement.failure:
            return _failed(ended.result, placement.failure), None
        return ended.result, ended.error


def _failed(result: Result, failure: str) -> Result:
    """The head knows only that it was asked to stop."""
    directory = RunDirectory(result.run_dir)
    for path in (directory.summary, directory.status):
        with contextlib.suppress(OSError, ValueError):
            write_json(path, json.loads(path.read_bytes()) | {"status": "failed", "error": failure})
    return dataclasses.replace(result, status="failed", error=failure)
