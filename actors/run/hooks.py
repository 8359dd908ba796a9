"""`learner.hooks`: users' functions, called in the first learner around the run and its updates."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from actors.protocol import Spent
from actors.run.pupil import Pupil
from actors.run.role import Role
from actors.runtime.messages import SUPERVISOR
from core import references
from core.columns import Columns
from core.config import arguments


class Learning:
    """What a hook is given: one policy in training."""

    def __init__(self, learner: Role, pupil: Pupil) -> None:
        self._learner, self._trainer = learner, pupil.trainer
        self.policy: str = pupil.plan.name

    @property
    def run_dir(self) -> Path:
        return self._learner.plan.home()

    @property
    def updates(self) -> int:
        return self._trainer.updates

    @property
    def env_steps(self) -> int:
        return self._learner.tally.env_steps

    def weights(self) -> Columns:
        """A copy, by the names of the PyTorch state dict."""
        return self._trainer.weights().copy()

    def stop(self) -> None:
        """Ends the run as a spent budget does, within a few more updates."""
        self._learner.port.send(SUPERVISOR, Spent())


class Hooks:
    def __init__(self, learner: Role, pupil: Pupil) -> None:
        self._learning = Learning(learner, pupil)
        hooks = sorted(learner.plan.config.learner.hooks, key=lambda hook: hook.priority)
        self._hooks = [
            (hook, references.resolve(hook.call, "learner.hooks"), arguments.copied(hook.kwargs))
            for hook in hooks
        ]
        if any(hook.when.endswith("update") for hook in hooks):  # whichever algorithm makes the update
            for method in ("step", "apply"):
                setattr(
                    pupil.trainer, method, functools.partial(self._around, getattr(pupil.trainer, method))
                )

    def _around(self, update: Callable[..., None], *given: Any, **named: Any) -> None:
        number = self._learning.updates + 1
        self.call("before_update", number)
        update(*given, **named)
        self.call("after_update", number)

    def call(self, when: str, number: int = 0) -> None:
        for hook, function, kwargs in self._hooks:
            if hook.when == when and number % hook.every == 0:
                function(self._learning, **kwargs)
