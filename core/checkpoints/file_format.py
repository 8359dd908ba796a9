"""The checkpoint file, and a run's folder of them. docs/guide/checkpoints.md gives the format.

The names of the fields of `PolicyState` and `Checkpoint` are keys of the file's manifest, so they must not
change.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from repertory.core import files
from repertory.core.config.former_defaults import unrecorded_settings
from repertory.core.data.columns import Columns, prefixed, unprefixed
from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import CheckpointError
from repertory.core.playing.league import League
from repertory.core.user_code import released_name

FORMAT = 1
_LEAGUE = ".league/"  # the prefix of a league's arrays, which no policy's name could give


@dataclass(frozen=True)
class PolicyState:
    """What a checkpoint holds of one policy.

    Attributes:
        spaces: Its observation and action spaces.
        agents: The names of the agents that it played.
        updates: How many updates it has had.
        batches: How many batches it has been trained on, which is the version of its weights.
        random: The state of its trainer's random generator.
        arrays: What `Trainer.state` returned: the weights, and whatever else training goes on from.
    """

    spaces: Spaces
    agents: tuple[str, ...]
    updates: int
    batches: int
    random: dict[str, Any]
    arrays: Columns

    @property
    def weights(self) -> Columns:
        """The network's weights, by the names of the PyTorch state dict."""
        return unprefixed("weights/", self.arrays)


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run at one moment, apart from replay and the environments.

    Attributes:
        config: The run's config, as `Config.resolved` gives it.
        policies: The state of each policy that has weights, by name.
        env_steps: The env steps that the run had taken.
        agent_steps: The agent steps that it had taken.
        seconds: How long it had run.
        score: The score of these very weights, if they were evaluated.
        league: The league, in self-play.
    """

    config: dict[str, Any]
    policies: dict[str, PolicyState]
    env_steps: int
    agent_steps: int
    seconds: float
    score: float | None = None
    league: League | None = None

    @property
    def updates(self) -> int:
        """The number of updates, summed over the policies."""
        return sum(policy.updates for policy in self.policies.values())

    def settings_of(self, policy: str) -> dict[str, Any]:
        """Returns the settings that the policy was trained with, as plain values."""
        shared: dict[str, Any] = self.config["policy"]
        entry: dict[str, Any] = self.config.get("policies", {}).get(policy.partition(".")[0], {})
        # An entry with another algorithm was saved whole, and any other only as its differences.
        return shared | entry if entry.get("algorithm") in (None, shared["algorithm"]) else entry

    @property
    def stage(self) -> int:
        """The stage of the curriculum that the run was in."""
        return int(self.config["env"].get("stage", 0))

    @property
    def revisions(self) -> dict[str, int]:
        """The revision of the default network, by entry of the config.

        A checkpoint of the first release does not record it, and has revision 1.
        """
        models = {name.partition(".")[0]: self.settings_of(name)["model"] for name in self.policies}
        return {entry: model.get("revision", 1) for entry, model in models.items()}


def _digest(manifest: str, arrays: Columns) -> str:
    """Returns the checksum of the manifest and of the arrays, with their names, dtypes and shapes."""
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {list(arrays[name].shape)}".encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _encode(checkpoint: Checkpoint) -> tuple[dict[str, Any], Columns]:
    """Splits a checkpoint into its manifest, which is plain values, and its arrays."""
    manifest: dict[str, Any] = vars(checkpoint) | {"policies": {}}
    del manifest["league"]  # the key is there only if there is a league
    arrays: Columns = {}
    for name, policy in checkpoint.policies.items():
        # safetensors would store a transposed array's memory as if it were not transposed.
        contiguous = {key: np.asarray(array, order="C") for key, array in policy.arrays.items()}
        arrays |= prefixed(f"{name}/", contiguous)
        entry = {key: value for key, value in vars(policy).items() if key != "arrays"}
        manifest["policies"][name] = entry | {"spaces": policy.spaces.to_json()}
    if checkpoint.league:
        manifest["league"] = checkpoint.league.standings()
        arrays |= prefixed(_LEAGUE, checkpoint.league.arrays())
    return manifest, arrays


def _decode(manifest: dict[str, Any], arrays: Columns) -> Checkpoint:
    """Puts together the checkpoint that `_encode` split. It changes `manifest` in doing so."""
    policies = manifest["policies"]
    for name, entry in policies.items():
        spaces = Spaces.from_json(entry["spaces"])
        decoded = {
            "spaces": spaces,
            "agents": tuple(entry["agents"]),
            "arrays": unprefixed(f"{name}/", arrays),
        }
        policies[name] = PolicyState(**(entry | decoded))
    if "league" in manifest:
        manifest["league"] = League.restored(manifest["league"], unprefixed(_LEAGUE, arrays), list(policies))
    for key, value in unrecorded_settings(manifest["config"]).items():
        manifest["config"]["policy"][key] = value
    return Checkpoint(**manifest)


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Writes a checkpoint file, which takes the place of `path` only once it is whole."""
    manifest, arrays = _encode(checkpoint)
    # The file is opened before the slow part, during which `path` could become another run's.
    with files.replacing(path) as file:
        text = json.dumps(manifest)
        metadata = {"repertory_format": str(FORMAT), "manifest": text, "sha256": _digest(text, arrays)}
        file.write(safetensors.numpy.save(arrays, metadata))


def read(path: Path) -> Checkpoint:
    """Reads a checkpoint file. Raises `CheckpointError` if it is missing, damaged or of a newer format."""
    if not path.is_file():
        raise CheckpointError(f"there is no checkpoint at {path}")
    try:
        with safetensors.safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            if "repertory_format" not in metadata:
                raise CheckpointError(f"{path} is not a Repertory checkpoint")
            version = int(metadata["repertory_format"])
            if version != FORMAT:
                advice = "upgrade Repertory to read it" if version > FORMAT else "it is damaged"
                raise CheckpointError(f"{path} has format {version}; {advice}")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
        if _digest(metadata["manifest"], arrays) != metadata["sha256"]:
            raise CheckpointError(f"{path} is damaged: its checksum does not match")
        return _decode(json.loads(metadata["manifest"]), arrays)
    except CheckpointError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged, or is not a checkpoint ({error})") from None


class CheckpointFolder:
    """A run's `checkpoints/` folder, which holds numbered checkpoints and the files below.

    Attributes:
        path: The folder.
        latest: The same file as the newest numbered checkpoint.
        best: The checkpoint with the best score.
        replay: The saved replay.
    """

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"
        self.latest = self.path / "latest"
        self.best = self.path / "best"
        self.replay = self.path / "replay.npz"

    def _numbered(self) -> list[tuple[int, Path]]:
        """Returns the number and the path of each numbered checkpoint, newest first."""
        found = []
        for path in self.path.glob("*-step-*"):
            number = path.name.partition("-")[0]
            if number.isdigit():
                found.append((int(number), path))
        return sorted(found, reverse=True)

    def add(self, checkpoint: Checkpoint, keep: int) -> Path:
        """Saves and returns the next numbered checkpoint. It becomes `latest`, and only `keep` are kept."""
        self.path.mkdir(exist_ok=True)
        older = self._numbered()
        number = older[0][0] + 1 if older else 0
        path = self.path / f"{number:06d}-step-{checkpoint.env_steps}"
        write(checkpoint, path)
        link = files.partial_path(self.latest)
        link.unlink(missing_ok=True)
        try:
            os.link(path, link)
        except OSError:  # a file system without hard links
            write(checkpoint, self.latest)
        else:
            link.replace(self.latest)
            files.sync_directory(self.path)
        for _, old in older[keep - 1 :]:
            old.unlink(missing_ok=True)
        return path

    def add_snapshot(self, checkpoint: Checkpoint, number: int) -> None:
        """Saves a league's snapshot as `league/<number>`.

        Number 0 founds a league, so an earlier league's folder is first kept under another name.
        """
        folder = self.path / "league"
        aside = self.path / f"league-until-{checkpoint.env_steps}"
        if number == 0 and folder.exists() and not aside.exists():
            folder.rename(aside)
        folder.mkdir(exist_ok=True)
        write(checkpoint, folder / f"{number:04d}")

    def remove_partial(self) -> None:
        """Removes the partial numbered checkpoints that a killed writer left behind."""
        for path in self.path.glob(".*-step-*.partial"):
            path.unlink(missing_ok=True)

    def resumable(self) -> list[Path]:
        """Returns the checkpoints that a run could continue from, the most preferred first."""
        numbered = dict(self._numbered()).values()
        return [path for path in (self.latest, *numbered, self.best) if path.exists()]

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Returns the newest checkpoint that can be read, or None if there are none at all.

        It tells `warn` of the damaged ones that it passed over, and raises `CheckpointError` if all are
        damaged.
        """
        problems = []
        for path in self.resumable():
            try:
                checkpoint = read(path)
            except CheckpointError as error:
                problems.append(str(error))
            else:
                if problems:
                    warn(f"{'; '.join(problems)}; using {path}")
                return checkpoint
        if problems:
            raise CheckpointError("no checkpoint can be read: " + "; ".join(problems))
        return None

    def best_score(self, config: dict[str, Any]) -> float | None:
        """Returns the score of `best`, or None if there is none that can be compared with this config's.

        A resume may have changed the environment, or how it is scored.
        """
        try:
            best = read(self.best)
        except CheckpointError:
            return None
        return best.score if _scored_task(best.config) == _scored_task(config) else None

    def replace_best(self, checkpoint: Checkpoint, *, beaten: bool) -> None:
        """Saves the checkpoint as `best`.

        If the old one was not `beaten`, because their scores cannot be compared, it is kept under another
        name.
        """
        self.path.mkdir(exist_ok=True)
        if not beaten and self.best.exists():
            self.best.replace(self.path / f"best-until-{checkpoint.env_steps}")
        write(checkpoint, self.best)


def _scored_task(config: dict[str, Any]) -> str:
    """Returns the settings that decide what a score means, as text that is equal if two scores compare."""
    env = config["env"]
    evaluator = config["evaluator"]
    parts = [env["id"], released_name(env["factory"]), env["kwargs"]]
    parts += [env.get(key) or None for key in ("variants", "evaluation_kwargs", "wrappers")]
    if stages := env.get("curriculum"):
        parts += [env["stage"], stages[env["stage"]]["kwargs"]]
    # The opponents follow the same rule as `Config.evaluation_opponents`.
    self_play = config.get("league", {}).get("opponents")
    default_opponents = ["random"] if self_play else []
    opponents = evaluator.get("opponents") or default_opponents
    parts += [evaluator.get("metric", "return"), opponents, evaluator["max_steps"]]
    return json.dumps(parts, sort_keys=True)
