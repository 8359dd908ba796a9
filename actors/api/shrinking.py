"""`repertory.distill`, and what `repertory.export` does for `int8`."""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.objects import with_objects
from repertory.actors.run_directory.directory import RunDirectory, write_json
from repertory.actors.serving.recordings import read_recording
from repertory.core.checkpoints.file_format import Checkpoint
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.checkpoints.scoring import Episodes, Substitute
from repertory.core.config import yaml_text
from repertory.core.config.load import load_config
from repertory.core.data.columns import Columns
from repertory.core.errors import UsageError
from repertory.core.playing.opponents import LanePlayer, PolicyByAgent
from repertory.core.playing.policy import NetworkPolicy
from repertory.core.playing.user_policy import Policy
from repertory.core.seeds import Seeds
from repertory.core.shrinking import distillation
from repertory.core.shrinking.comparison import Agreement, latencies, paired_scores
from repertory.core.shrinking.observations import Observer, Recording, observing

_CALIBRATION_STEPS = 16_000
_HELD_OUT = 0.1  # the last share of a recording, on which the result is judged


@dataclasses.dataclass
class Evidence:
    """What a smaller policy is fitted to, and judged on: its run's environment, or else a recording.

    Args:
        name: The policy that a recording is of, if the run had several.
        observations: The file with the recording.
        episodes: How many episodes a score has.
    """

    loaded: LoadedCheckpoint
    name: str | None
    observations: str | os.PathLike[str] | None
    episodes: int
    seed: int

    def __post_init__(self) -> None:
        if self.episodes < 1 or self.seed < 0:
            raise UsageError("there must be at least 1 episode, and the seed may not be negative")
        self.seeds = Seeds(self.seed).child("shrink")
        self.fitted: Recording | None = None
        self._held_out: Recording | None = None
        if self.observations is not None:
            spaces = self.loaded.checkpoint.policies[self.loaded.policy_name(self.name)].spaces
            self.fitted, self._held_out = _split(read_recording(Path(self.observations).expanduser(), spaces))
        elif not self.loaded.config.env.given:
            raise UsageError(
                "this run has no environment that can be built here. Give a file of real observations with"
                " --observations, or an environment with env.id or env.factory"
            )

    def observing(self) -> Any:
        """Returns a context with the `Observer` of what there is to fit."""
        return observing(self.loaded, self.name, self.fitted, self.seeds)

    def players(self, observer: Observer, ours: Mapping[str, LanePlayer]) -> PolicyByAgent:
        """Returns what plays each agent: these players of some policies, and for the rest what was saved."""
        mapping = observer.agent_mapping
        return Substitute(self.loaded, ours).mixture(mapping, self.seeds.generator())[0][1]

    def judge(self, before: Mapping[str, LanePlayer], after: Mapping[str, LanePlayer]) -> dict[str, Any]:
        """Compares the players of some policies: by their scores, or with a recording by their actions."""
        if not self._held_out:
            episodes = Episodes(self.loaded.config, self.episodes, self.seed)
            return paired_scores(episodes, Substitute(self.loaded, before), Substitute(self.loaded, after))
        (name,) = before
        both = Agreement(before[name], after[name])
        with observing(self.loaded, name, self._held_out, self.seeds) as observer:
            observer.seat(self.players(observer, {name: both}))
            observer.play(sum(map(len, self._held_out)))
        return dict(both.result())


def _split(recording: Recording) -> tuple[Recording, Recording]:
    """Divides a recording into what is fitted and what is held out, by its steps in their order."""
    steps = [(number, seen) for number, episode in enumerate(recording) for seen in episode]
    place = len(steps) - math.ceil(_HELD_OUT * len(steps))

    def episodes(part: list[tuple[int, Columns]]) -> Recording:
        return [[seen for _, seen in own] for _, own in itertools.groupby(part, lambda step: step[0])]

    return episodes(steps[:place]), episodes(steps[place:])


def int8_model(exported: Any, model: bytes, evidence: Evidence) -> tuple[bytes, dict[str, Any]]:
    """Returns the 8-bit form of an `ExportedPolicy`'s ONNX model, and how the two compare."""
    from repertory.core.shrinking.int8 import OnnxPlayer, quantized  # which needs an extra

    name = evidence.loaded.policy_name(evidence.name)
    fed: list[Columns] = []
    with evidence.observing() as observer:
        observer.seat(evidence.players(observer, {name: OnnxPlayer(model, exported, fed)}))
        observer.play(sum(map(len, evidence.fitted)) if evidence.fitted else _CALIBRATION_STEPS)
    if not fed:
        raise UsageError(
            f"the policy {name} got no turn in {_CALIBRATION_STEPS:,} env steps; give --observations"
        )
    before, after = OnnxPlayer(model, exported), OnnxPlayer(quantized(model, fed), exported)
    one = {key: column[:1] for key, column in fed[0].items()}
    seconds = latencies(lambda: before.session.run(None, one), lambda: after.session.run(None, one))
    comparison = {"bytes": [len(model), len(after.model)], "seconds": seconds}
    return after.model, comparison | evidence.judge({name: before}, {name: after})


def distill(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    hidden: Sequence[int],
    *,
    steps: int = 200_000,
    episodes: int = 20,
    seed: int = 0,
    observations: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    env: Any = None,
    model: Any = None,
    algorithm: Any = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Trains a narrower network to take a policy's greedy actions, and saves it as a run directory.

    Args:
        path: A checkpoint file, or a run directory, whose best checkpoint is taken, or else its latest.
        out: The directory to write, which `load_policy`, `evaluate`, `export` and `serve` take.
        hidden: The widths of the new network's hidden layers.
        steps: How many env steps to learn from. It makes half as many updates.
        episodes: On how many episodes the two policies are compared.
        seed: The seed of the training, and of those episodes.
        observations: A file of real observations, for a policy whose environment cannot be built here. Each
            line has the JSON of a request to `/v1/act`.
        overrides: Values by dotted key. Those under `policy` and `policies` are settings of the new network,
            which is trained by `bc`. The others replace the run's.
        env: The `env` that `train` was given, if it cannot be imported by its name.
        model: The same for its `model`.
        algorithm: The same for its `algorithm`.
        trust: Whether a checkpoint outside its run directory may import the modules that it names.

    Returns:
        Pairs of figures for before and after: the `bytes` of the weights that act, the `seconds` that one
            action takes, and the `score`. The score's `difference` has a paired 95% `difference_interval`.
            With `observations`, the share of actions in `agreement` stands in for those three. `warning`
            says in words that the score fell, or is None.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or it needs `trust`.
        ValueError: `out` holds a run, there is nothing to learn from, or the policy is a PSRO mixture.

    Example:
        ```python
        result = repertory.distill("runs/my-run", "runs/small", hidden=[16, 16])
        print(result["bytes"], result["score"])
        ```
    """
    if steps < distillation.ROUNDS:
        raise UsageError(f"there must be at least {distillation.ROUNDS} steps")
    directory = RunDirectory(out)
    directory.require_unused()
    given = dict(overrides or {})
    students_own = {
        key: given.pop(key) for key in list(given) if key.partition(".")[0] in ("policy", "policies")
    }
    with CallerState().protected(computing=True):
        loaded = LoadedCheckpoint(
            path, with_objects(given, env, model, algorithm), trust=trust, with_env=True
        )
        if observations is not None and len(loaded.checkpoint.policies) > 1:
            raise UsageError("a file of observations is of one policy, but this run has several")
        evidence = Evidence(loaded, None, observations, episodes, seed)
        return _distill(evidence, directory, list(hidden), steps, students_own)


def _distill(
    evidence: Evidence, directory: RunDirectory, hidden: list[int], steps: int, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    began, loaded = time.monotonic(), evidence.loaded
    updates = max(steps // 2 // distillation.ROUNDS, 1)  # in each round
    steps = max(steps, sum(map(len, evidence.fitted or ())))
    config = load_config(
        distillation.student_config(loaded, hidden, updates * distillation.ROUNDS), overrides
    ).config
    saved = loaded.checkpoint.policies
    teachers = {name: loaded.only_network(name, evidence.seeds.generator()) for name in saved}
    students = {
        name: distillation.Student(
            teacher,
            config.entry(name).settings,
            config.learner.native,
            steps * len(saved[name].agents),
            evidence.seeds.child(name),
        )
        for name, teacher in teachers.items()
    }
    with evidence.observing() as observer:
        observer.seat(evidence.players(observer, students))
        for _ in range(distillation.ROUNDS):
            observer.play(steps // distillation.ROUNDS)
            for student in students.values():
                student.train(updates)
                student.teachers_share /= 2

    states = {name: student.state(saved[name].agents) for name, student in students.items()}
    checkpoint = Checkpoint(config.resolved(), states, steps, steps, time.monotonic() - began)
    with directory.locked():
        directory.require_empty()
        directory.begin(yaml_text.dump(checkpoint.config))
        directory.checkpoints.add(checkpoint, keep=1)
        totals = {
            name: getattr(checkpoint, name) for name in ("env_steps", "agent_steps", "updates", "seconds")
        }
        write_json(directory.status, {"status": "finished"} | totals)

    clones = {
        name: NetworkPolicy(student.algorithm, student.network, teachers[name].explorer)
        for name, student in students.items()
    }
    sizes = [sum(policy.acting_bytes for policy in each.values()) for each in (teachers, clones)]
    seconds = latencies(*(_one_action(next(iter(each.values()))) for each in (teachers, clones)))
    return {"bytes": sizes, "seconds": seconds} | evidence.judge(teachers, clones)


def _one_action(network_policy: NetworkPolicy) -> Any:
    """Returns a function that chooses one action, as a user's program would."""
    spaces, policy = network_policy.algorithm.spaces, Policy({"": [(1, network_policy)]})
    blank = spaces.observation.blank(1)
    for leaf in (
        spaces.observation.mask.leaves("observation['action_mask']") if spaces.observation.mask else ()
    ):
        blank[leaf.name][:] = 1
    observation = spaces.observation.tree(lambda name: blank[name][0])
    mask = [True] * sum(spaces.action.groups) if spaces.mask_in_info else None
    return lambda: policy.act(observation, mask=mask)
