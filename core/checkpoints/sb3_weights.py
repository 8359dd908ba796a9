"""Reads the MLP policy of PPO, A2C, DQN or SAC from a `.zip` that Stable-Baselines3 saved.

Nothing in it is unpickled but tensors. Its settings are read from the text beside each pickled one.
"""

import io
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.data.columns import Columns
from repertory.core.errors import CheckpointError
from repertory.core.models.spec import ModelSpec

_MOST_BYTES = 1 << 30  # of one member of the archive, unpacked
# By the head that marks each kind of policy: where each of our heads has its layers, in order.
_LAYERS: dict[str, dict[str, tuple[str, ...]]] = {
    "action_net": {
        "policy": ("mlp_extractor.policy_net.", "action_net."),
        "value": ("mlp_extractor.value_net.", "value_net."),
    },
    "q_net": {"q": ("q_net.q_net.",)},
    "actor": {"policy": ("actor.latent_pi.", "actor.mu."), "q1": ("critic.qf0.",), "q2": ("critic.qf1.",)},
}
_ALGORITHMS = {"action_net": "ppo", "q_net": "dqn", "actor": "sac"}


def is_sb3_archive(path: Path) -> bool:
    """Says whether a file is an archive with a policy of Stable-Baselines3's in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {"data", "policy.pth"} <= set(archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


class SB3Policy:
    """The weights and the settings of a saved policy.

    Args:
        path: The archive.
        read_tensors: Reads a state dict that `torch.save` wrote.

    Raises:
        CheckpointError: It is damaged, or holds another kind of policy.
    """

    def __init__(self, path: Path, read_tensors: Callable[[io.BytesIO], Columns]) -> None:
        self._path = path
        try:
            with zipfile.ZipFile(path) as archive:
                if any(member.file_size > _MOST_BYTES for member in archive.infolist()):
                    raise CheckpointError(f"{path} holds a file of more than {_MOST_BYTES >> 30} GiB")
                self._data = json.loads(archive.read("data"))
                self._tensors = read_tensors(io.BytesIO(archive.read("policy.pth")))
                if "actor.log_std.weight" in self._tensors:
                    self._tensors |= read_tensors(io.BytesIO(archive.read("pytorch_variables.pth")))
        except (zipfile.BadZipFile, KeyError, json.JSONDecodeError, UnicodeError) as error:
            raise CheckpointError(f"{path} is damaged ({error})") from None
        self._kind = self._find_kind()

    def _find_kind(self) -> str:
        names = self._tensors.keys()
        kind = next((kind for kind in _LAYERS if any(name.startswith(f"{kind}.") for name in names)), None)
        obstacles = {
            "has a features extractor of its own, such as a CNN": any(
                "features_extractor" in n for n in names
            ),
            "is recurrent": any("lstm" in name for name in names),
            "explores with gSDE": self._data.get("use_sde"),
            "is of another algorithm": not kind or (kind == "actor" and "actor.log_std.weight" not in names),
        }
        if reason := next((reason for reason, found in obstacles.items() if found), None):
            raise CheckpointError(
                f"the policy in {self._path} {reason}; of Stable-Baselines3's, only the MlpPolicy of"
                " PPO, A2C, DQN and SAC can be loaded"
            )
        assert kind
        return kind

    def _layers(self, head: str) -> list[str]:
        """Returns the names of a head's linear layers, in order."""
        return [
            name.removesuffix(".weight")
            for prefix in _LAYERS[self._kind][head]
            for name in self._tensors
            if name.startswith(prefix) and name.endswith(".weight")
        ]

    @property
    def _activation(self) -> str:
        given = (self._data.get("policy_kwargs") or {}).get("activation_fn")
        if given is None:
            return "tanh" if self._kind == "action_net" else "relu"
        named = re.search(r"torch\.nn\.[\w.]*\.(ReLU|Tanh|ELU|GELU|SiLU|Identity)'>", str(given))
        if not named:
            raise CheckpointError(
                f"the policy in {self._path} has an activation that the default model lacks: {given}"
            )
        return named[1].lower()

    def require_same_actions(self, spec: ModelSpec, *, scales_actions: bool) -> None:
        """Refuses a model that would act otherwise with these weights, and says which settings would not."""
        head = next(iter(_LAYERS[self._kind]))
        if head not in spec.heads or ("q1" in spec.heads) != (self._kind == "actor"):
            raise CheckpointError(f"{self._path} needs policy.algorithm: {_ALGORITHMS[self._kind]}")
        hidden = [len(self._tensors[f"{layer}.weight"]) for layer in self._layers(head)[:-1]]
        saved_and_ours: dict[str, tuple[Any, Any]] = {
            "model.hidden": (hidden, list(spec.hidden)),
            "model.activation": (self._activation, spec.activation),
            "model.layer_norm": (False, spec.settings.layer_norm),
            "model.conv": ([], [] if not spec.convolutional else None),
            "normalize_observations": (False, bool(spec.standardized)),
            "scale_actions": (self._kind == "actor", scales_actions),
        }
        needed = [
            f"policy.{key}: {json.dumps(saved).strip(chr(34))}"
            for key, (saved, ours) in saved_and_ours.items()
            if saved != ours
        ]
        if needed:
            raise CheckpointError(
                f"to act as it did, the policy in {self._path} needs {' and '.join(needed)}"
            )

    def weights(self, input_scale: np.ndarray[Any, Any]) -> Columns:
        """Returns the weights under our names. `input_scale` is what our model multiplies each feature by."""
        tensors = self._tensors
        weights: Columns = {}
        for head in _LAYERS[self._kind]:
            for index, layer in enumerate(self._layers(head)):
                for part in ("weight", "bias"):
                    array = tensors[f"{layer}.{part}"]
                    if layer == "actor.mu":  # Our one head has the means, and then the log deviations.
                        array = np.concatenate([array, tensors[f"actor.log_std.{part}"]])
                    if index == 0 and part == "weight" and array.shape[1] >= len(input_scale):
                        array = array.copy()
                        array[:, : len(input_scale)] /= input_scale
                    weights[f"heads.{head}.{2 * index}.{part}"] = array  # An activation lies between layers.
        for theirs, ours in (("log_std", "log_std"), ("log_ent_coef", "log_temperature")):
            if theirs in tensors:
                weights[f"constants.{ours}"] = tensors[theirs]
        return weights
