"""`repertory.Run`, a run that its caller advances a call at a time."""

import contextlib
import dataclasses
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.numpy

from repertory.actors.api.background import BackgroundSession
from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.objects import with_objects
from repertory.actors.monitoring.events import Event
from repertory.actors.protocol.messages import LoadWeights, SaveCheckpoint
from repertory.actors.session.controlled_supervisor import Control, Request
from repertory.actors.session.session import Result, Session
from repertory.core.checkpoints.initial_weights import weights_for
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.checkpoints.scoring import Episodes
from repertory.core.config.changes import changes_for, changes_for_call
from repertory.core.errors import ConfigError, RunError
from repertory.core.seeds import IsolatedGenerators, Seeds
from repertory.core.settings.env import Call

Callback = Callable[[Event], object]


class Run:
    """A run that you advance from your own loop: train a little, look at the result, and decide.

    Its actors start at once, and keep their environments and replay between your calls. Use it in a `with`
    block, or call `stop`, so that the run saves and its processes end.

    The config's stop rules still hold, and the clock of `stop.seconds` keeps running between your calls.
    `cluster.mode` must be `processes` or `serial`.

    Args:
        config: The path of a YAML file, the name of a shipped config, or a dict of settings. With `resume`,
            it is a run directory.
        overrides: Values that replace the config's, by dotted key, such as `{"policy.lr": 1e-3}`.
        env: A Gymnasium id, a function or class that makes an environment, or an environment, which is
            copied for each use. It stands for `env.id` or `env.factory`.
        model: A function or class that makes a PyTorch module, or a module, which is copied for each use. It
            stands for `policy.model.factory`.
        algorithm: An algorithm's class or name. It stands for `policy.algorithm`.
        resume: Whether to continue the run in `config` from its newest checkpoint. Pass `env`, `model` or
            `algorithm` again if the run was given one that cannot be imported by its name.
        quiet: Whether to hide the plan and the progress. Warnings are still shown.
        callbacks: Functions that are called with each `Event`, as for `train`. They are called while you wait
            in `train` or `stop`.

    Attributes:
        run_dir: The run directory.

    Raises:
        ConfigError: The config cannot be used, or its `cluster.mode` is `ray`.
        CheckpointError: The run to resume has no checkpoint that can be used.
        RunError: The actors could not start.

    Example:
        ```python
        import repertory

        with repertory.Run("ppo.yaml", {"stop.mean_return": None}) as run:
            for _ in range(3):
                metrics = run.train(env_steps=4096)
                print(metrics["env_steps"], run.evaluate(episodes=5)["mean_return"])
        ```
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        *,
        env: Any = None,
        model: Any = None,
        algorithm: Any = None,
        resume: bool = False,
        quiet: bool = True,
        callbacks: Callback | Iterable[Callback] = (),
    ) -> None:
        self._callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, self._callbacks)):
            raise TypeError("each of the callbacks must be a function that takes an event")
        self._in_callback = False
        self._spare_env: Any = None  # on which each call of `call_envs` is tried first
        self._control = Control(wants_events=bool(self._callbacks))
        self._caller = CallerState()
        settings = with_objects(overrides, env=env, model=model, algorithm=algorithm)
        with self._caller.protected(computing=False):
            session = Session(config, settings, resume=resume, quiet=quiet, control=self._control)
        if session.config.cluster.mode == "ray":
            raise ConfigError(
                "repertory.Run and callbacks need cluster.mode processes or serial; hosts can still attach"
            )
        self._session = session
        self._background = BackgroundSession(session, self._control, self._caller)
        assert session.monitor
        self._monitor = session.monitor
        self.run_dir: Path = session.monitor.directory.path

    def train(self, *, env_steps: int | None = None, updates: int | None = None) -> dict[str, Any]:
        """Trains for some more env steps or updates, and then pauses.

        Given both limits, it pauses at whichever comes first. Given neither, it trains until a stop rule
        ends the run. Once the run has ended, this only returns how it ended. Ctrl-C pauses the run.

        Args:
            env_steps: How many more env steps to take. The updates that are due for them are made too.
            updates: How many more updates to make.

        Returns:
            The run's `status`, totals and other keys of `summary.json`, and the newest value of each
                metric. The status is `"running"` until the run has ended.

        Raises:
            ValueError: A limit is negative.
            RunError: The run has failed.

        Example:
            ```python
            metrics = run.train(env_steps=4096)
            print(metrics["updates"], metrics.get("collector/return"))
            ```
        """
        for count in (env_steps, updates):
            if count is not None and not count >= 0:  # Unlike `count < 0`, this refuses NaN.
                raise ValueError("env_steps and updates must be at least 0")
        if self._in_callback:
            raise RuntimeError("a callback cannot call train, since the run is already training")
        request = Request(
            "train",
            env_steps=math.inf if env_steps is None else float(env_steps),
            updates=math.inf if updates is None else float(updates),
        )
        metrics: dict[str, Any] | None = {}
        while metrics == {}:  # That answer only says that there are events.
            try:
                metrics = self._background.ask(request)
            except RunError:
                self._call_back()
                raise
            self._call_back()
            request = Request("wait")
        return metrics or self._monitor.metrics | dataclasses.asdict(self._background.result())

    def set(self, overrides: Mapping[str, Any]) -> None:
        """Changes settings in every actor, and in the run's `config.yaml`, so that a resume keeps them.

        Every setting that takes a schedule can be changed, such as `policy.lr`, `policy.entropy` and
        `policy.epsilon`. So can `gamma`, `gae_lambda`, `epochs` and `target_kl` of PPO and its kin. A
        schedule counts from the start of the run, as always.

        Args:
            overrides: The new values, by dotted key.

        Raises:
            ConfigError: A setting cannot be changed in a live run, or its value is not valid. Nothing has
                then been changed.
            RunError: The run has ended.

        Example:
            ```python
            run.set({"policy.lr": 1e-4, "policy.entropy": 0})
            ```
        """
        with self._computing():
            changes = changes_for(self._monitor.live.config, overrides)
        self._change(Request("change", changes=changes))

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of every training environment, on every host, before its next step.

        The call is recorded in `env.calls`, and so is also made on each environment that is built later,
        after a failure or a resume. The evaluator's environments are left alone, so that scores compare.

        The call is first tried on a spare environment in your own process, so a mistake is raised here.

        Args:
            method: The name of a method of the environment, or of one of its wrappers.
            *args: Its arguments, which may hold plain values, NumPy arrays and paths.
            **kwargs: Its keyword arguments.

        Raises:
            ConfigError: There is no such method, or the arguments cannot be saved.
            RunError: The run has ended.

        Example:
            ```python
            run.call_envs("set_level", 3)
            ```
        """
        from repertory.core.envs import calls
        from repertory.core.envs.factory import EnvFactory

        config = self._monitor.live.config
        if config.env.external:
            raise ConfigError("this run's environments are external, so it cannot call them", "env.external")
        call = Call(method=method, args=list(args), kwargs=kwargs)
        changes = changes_for_call(config, call)
        with self._computing():
            if self._spare_env is None:
                self._spare_env = EnvFactory(config.env, "probe", Seeds(config.seed)).make(0)
                for earlier in config.env.calls:
                    calls.apply(self._spare_env, earlier)
            calls.apply(self._spare_env, call)
        self._change(Request("change", changes=changes))

    def load(self, path: str | os.PathLike[str], *, strict: bool | None = None) -> None:
        """Replaces the weights in training with saved ones, and saves a checkpoint of them.

        The run keeps its own settings, counts, optimizer state and replay, and the evaluator keeps its
        `best`.

        Args:
            path: Anything that `learner.load` takes, such as what another run's `save` returned.
            strict: Whether the weights must fit the whole model. By default it is `learner.load_strict`.

        Raises:
            CheckpointError: The weights cannot be read, or do not fit. The run then keeps its own.
            RunError: The run has ended.

        Example:
            ```python
            worst.load(best.save())
            ```
        """
        plan = self._session.plan
        assert plan
        strict = plan.config.learner.load_strict if strict is None else strict
        weights = {}
        for policy in plan.policies:
            if not policy.frozen:
                with self._computing():
                    file = Path(path).expanduser()
                    fitted = weights_for(file, policy.name, policy.algorithm(), policy.weights, strict=strict)
                if fitted.difference:
                    self._monitor.announce(f"warning: {fitted.difference}")
                arrays = {name: array.copy(order="C") for name, array in fitted.arrays.items()}
                weights[policy.name] = safetensors.numpy.save(arrays)
        self._change(Request("save", order=LoadWeights(weights, silently=self._in_callback)))

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Saves a checkpoint of the present weights, as the run's latest.

        Args:
            path: Where to put a copy of the checkpoint, which later saves will not replace.

        Returns:
            The path of the copy if you asked for one, or else that of the run's latest checkpoint.

        Raises:
            RunError: The checkpoint could not be saved, or the run has failed.

        Example:
            ```python
            policy = repertory.load_policy(run.save())
            ```
        """
        self._background.ask(Request("save", order=SaveCheckpoint(silently=self._in_callback)))
        latest = self._monitor.directory.checkpoints.latest
        return Path(shutil.copy(latest, path)) if path else latest

    def evaluate(self, episodes: int = 10, *, seed: int = 0) -> dict[str, Any]:
        """Saves a checkpoint, and scores its weights on fresh episodes in your own process.

        Args:
            episodes: How many episodes to play.
            seed: The seed of those episodes.

        Returns:
            What `repertory evaluate --json` prints: `mean_return`, its 95% `interval`, the episodes'
                `returns`, `lengths` and `seeds`, and the mean of each measure under `measures`. Matches
                against opponents add `wins`, `draws` and `losses`.

        Raises:
            ValueError: `episodes` is less than 1.
            RunError: The checkpoint could not be saved, or the run has failed.

        Example:
            ```python
            score = run.evaluate(episodes=20)["mean_return"]
            ```
        """
        if episodes < 1:
            raise ValueError("episodes must be at least 1")
        latest = self.save()
        with self._computing():
            loaded = LoadedCheckpoint(latest, {}, trust=True, with_env=True, config=self._monitor.live.config)
            return Episodes(loaded.config, episodes, seed).play(loaded).summary()

    def stop(self) -> Result:
        """Saves a last checkpoint, and ends the run and all its processes.

        Leaving the `with` block does the same. If the run has already ended, this only says how.

        Returns:
            How the run ended.

        Raises:
            RunError: The run has failed.

        Example:
            ```python
            run = repertory.Run("ppo.yaml")
            run.train(updates=100)
            result = run.stop()
            ```
        """
        self._end()
        self._call_back()
        return self._background.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.stop()
        else:  # Neither the run's failure nor a callback's must hide the caller's own exception.
            self._end()

    def _change(self, request: Request) -> None:
        """Has a request served that needs a live run.

        A callback may lag behind the run's end, and is excused.
        """
        if not self._background.ask(request) and not self._in_callback:
            raise RunError("the run has ended, so it cannot be changed; resume it")

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Surrounds users' code that runs on this thread. It gets generators apart from the run's."""
        with self._caller.protected(computing=False), IsolatedGenerators():
            yield

    def _call_back(self) -> None:
        """Gives each event so far to the callbacks.

        If one raises, it stops the run, and none is called again.
        """
        events = self._control.events
        while events and not self._in_callback:
            event = dataclasses.replace(events.popleft(), run=self)
            self._in_callback = True
            try:
                for callback in self._callbacks:
                    callback(event)
            except BaseException:
                self._callbacks = []
                self._end()
                raise
            finally:
                self._in_callback = False

    def _end(self) -> None:
        self._background.end()
        spare, self._spare_env = self._spare_env, None
        if hasattr(spare, "close"):
            spare.close()
