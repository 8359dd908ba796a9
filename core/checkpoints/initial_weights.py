"""Reads the weights that a new run starts from, or that `Run.load` gives a live one.

They come from a checkpoint, a run directory, a plain PyTorch state dict or Stable-Baselines3.
"""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from repertory.core.algorithms import lookup
from repertory.core.algorithms.base import Algorithm
from repertory.core.checkpoints.clones import cloned_policy
from repertory.core.checkpoints.loading import find_checkpoint
from repertory.core.checkpoints.sb3_weights import SB3Policy, is_sb3_archive
from repertory.core.data.columns import Columns, Fields
from repertory.core.errors import CheckpointError, ConfigError
from repertory.core.models import features
from repertory.core.settings.config import Config
from repertory.core.settings.policy import REVISIONS, PolicySettings
from repertory.core.user_code import released_name

_LOOSE_HINT = ". To load what does fit, set learner.load_strict: false"


class Fitted(NamedTuple):
    """Weights under a model's names, and if they were not loaded strictly, what did not fit it."""

    arrays: Columns
    difference: str | None = None


def starting_weights(
    config: Config, algorithms: Mapping[str, Algorithm], models: Mapping[str, Fields]
) -> dict[str, Fitted]:
    """Returns the weights of each policy that has a `load` of its own, or that `learner.load` covers.

    `models` has the names and shapes of each policy's weights. A policy with nothing to load is left out, and
    so are constants and moments that its file lacks. Those start as usual.
    """
    weights: dict[str, Fitted] = {}
    for name, fields in models.items():
        entry = config.entry(name)
        with _load_path(config, name) as path:
            if not path:
                continue
            loaded, saved_settings = _read(path, name, algorithms[name])
            overridden = _overridden_constants(entry.settings, saved_settings)
            strict = config.learner.load_strict
            clone = cloned_policy(loaded, saved_settings, algorithms[name], fields, path, strict=strict)
            arrays, difference = Fitted(clone) if clone else _fitted(loaded, fields, path, strict=strict)
            kept = {key: array for key, array in arrays.items() if key not in overridden}
            weights[name] = Fitted(kept, difference)
            if entry.frozen:
                _require_same_kind(path, name, entry.settings)
    return weights


def weights_for(path: Path, name: str, algorithm: Algorithm, fields: Fields, *, strict: bool) -> Fitted:
    """Returns the weights in a file for the policy of that name, whose model has these fields."""
    loaded, saved_settings = _read(path, name, algorithm)
    clone = cloned_policy(loaded, saved_settings, algorithm, fields, path, strict=strict)
    return Fitted(clone) if clone else _fitted(loaded, fields, path, strict=strict)


def loaded_revisions(config: Config, policies: Iterable[str], unrecorded: int) -> dict[str, int]:
    """Returns the revision of the default network that each entry's starting weights need.

    An entry that loads nothing gets the newest. One that loads a plain state dict gets `unrecorded`.
    """
    revisions = {}
    for name in policies:
        revision = REVISIONS[0]
        with _load_path(config, name) as path:
            if path and not is_sb3_archive(path):
                _, saved_settings = _read(path, name)
                revision = saved_settings["model"].get("revision", 1) if saved_settings else unrecorded
        revisions[name.partition(".")[0]] = revision
    return revisions


@contextlib.contextmanager
def _load_path(config: Config, name: str) -> Iterator[Path | None]:
    """Gives the path that the policy starts from, if any, and blames its setting for a `CheckpointError`."""
    path = config.entry(name).load
    key = f"policies.{name.partition('.')[0]}.load"
    if not path:
        path = config.learner.load
        key = "learner.load"
    try:
        yield Path(path) if path else None
    except CheckpointError as error:
        raise ConfigError(f"{key}: {error}", key) from None


def _read(path: Path, name: str, algorithm: Algorithm | None = None) -> tuple[Columns, dict[str, Any]]:
    """Returns the weights for that policy, and the settings that they were trained with, if recorded."""
    if not path.exists():
        raise CheckpointError(f"there is no file {path}")
    if algorithm and is_sb3_archive(path):
        return _sb3_weights(path, algorithm), {}
    state_dict = _state_dict(path)
    if state_dict is not None:
        return state_dict, {}
    checkpoint = find_checkpoint(path)
    if len(checkpoint.policies) == 1:
        (name,) = checkpoint.policies
    if name not in checkpoint.policies:
        raise CheckpointError(f"{path} has no policy {name}; it has {', '.join(checkpoint.policies)}")
    return checkpoint.policies[name].weights, checkpoint.settings_of(name)


def _sb3_weights(path: Path, algorithm: Algorithm) -> Columns:
    policy = SB3Policy(path, lambda file: _torch_state_dict(path, file))
    policy.require_same_actions(algorithm.model, scales_actions=algorithm.scales_actions)
    # We scale all bytes to lie between 0 and 1, and it scales only those of images.
    leaves = [leaf.space for leaf in algorithm.spaces.observation.leaves()]
    scales = [1 if len(leaf.shape) == 3 else features.scale(leaf) for leaf in leaves]
    return policy.weights(
        np.repeat(np.float32(1) * np.array(scales), [features.width(leaf) for leaf in leaves])
    )


def _overridden_constants(settings: PolicySettings, saved_settings: Mapping[str, Any]) -> set[str]:
    """Returns the learned constants for which the config gives a new start, which wins over the file's.

    A start is new if it is neither the setting's default nor what the saved run was given.
    """
    names = set()
    for constant, key in lookup.find(settings.algorithm).starts_from.items():
        default = type(settings).model_fields[key].default
        if getattr(settings, key) not in (default, saved_settings.get(key)):
            names.add(f"constants.{constant}")
    return names


def _require_same_kind(path: Path, name: str, settings: PolicySettings) -> None:
    """Refuses to freeze a checkpoint's weights under settings with which they would act differently.

    Weights that go on training can adapt to another activation. Frozen ones would just be wrong.
    """
    if is_sb3_archive(path) or _state_dict(path) is not None:  # It records no settings of ours.
        return
    checkpoint = find_checkpoint(path)
    if checkpoint.league and checkpoint.config["league"]["opponents"] == "psro":
        raise CheckpointError(f"{path} is a mixture; load one of its checkpoints/league")
    if name not in checkpoint.policies:
        name = next(iter(checkpoint.policies))
    saved = checkpoint.settings_of(name)
    given = settings.model_dump()
    for key, saved_value, given_value in (
        ("algorithm", released_name(saved["algorithm"]), released_name(given["algorithm"])),
        ("model.activation", saved["model"]["activation"], given["model"]["activation"]),
        ("scale_actions", saved.get("scale_actions"), given.get("scale_actions")),
        ("like", saved.get("like"), given.get("like")),
    ):
        if saved_value != given_value and (saved_value or given_value):
            raise CheckpointError(f"{path} was trained with {key} {saved_value}; give the policy the same")


def _state_dict(path: Path) -> Columns | None:
    """Reads a state dict from a safetensors or PyTorch file. Returns None for a checkpoint or a directory."""
    if path.is_dir():
        return None
    try:
        with safetensors.safe_open(path, framework="np") as file:
            if "repertory_format" in (file.metadata() or {}):
                return None
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
    except safetensors.SafetensorError:
        pass
    return _torch_state_dict(path)


def _torch_state_dict(path: Path, member: BinaryIO | None = None) -> Columns:
    """Reads a state dict that `torch.save` wrote to a file or a member of it, with floats as float32."""
    import torch

    try:
        loaded = torch.load(member or path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        loaded = None
    if isinstance(loaded, Mapping) and isinstance(loaded.get("model"), Mapping):  # as nerveX saves one
        loaded = loaded["model"]
    if not isinstance(loaded, Mapping) or not all(map(torch.is_tensor, loaded.values())):
        raise CheckpointError(f"{path} is neither a whole checkpoint nor a state dict of tensors")
    arrays = {}
    for name, tensor in loaded.items():
        if tensor.is_floating_point():
            tensor = tensor.float()
        arrays[name] = tensor.detach().numpy()
    return arrays


def _fitted(loaded: Columns, fields: Fields, path: Path, *, strict: bool) -> Fitted:
    """Returns the loaded weights under the model's names, having checked their shapes and values."""
    # The scale of rewards is no part of the network, so a model that keeps none can do without it.
    loaded = {name: array for name, array in loaded.items() if name in fields or name != "moments.returns"}
    weights, difference = (_matched(loaded, fields, path), None) if strict else _overlap(loaded, fields, path)
    for name, array in weights.items():
        shape = fields[name].shape
        if array.shape != shape:
            raise CheckpointError(
                f"{path} does not fit the model: {name} is {array.shape}, not {shape}{_LOOSE_HINT}"
            )
        if not np.isfinite(array).all():
            raise CheckpointError(f"{path} holds NaN or infinity in {name}")
    return Fitted(weights, difference)


def _overlap(loaded: Columns, fields: Fields, path: Path) -> Fitted:
    """Returns the loaded weights whose names and shapes are the model's, and names all others."""
    with contextlib.suppress(CheckpointError):
        loaded = _matched(loaded, fields, path)
    loaded = {
        f"module.{name}" if f"module.{name}" in fields else name: array for name, array in loaded.items()
    }
    shared = [name for name in fields if name in loaded]
    weights = {name: loaded[name] for name in shared if loaded[name].shape == fields[name].shape}
    differences = {
        "the file lacks": [name for name in fields if name not in loaded],
        "the model lacks": [name for name in loaded if name not in fields],
        "the shapes differ in": [
            f"{name} ({list(loaded[name].shape)} in the file, {list(fields[name].shape)} in the model)"
            for name in shared
            if name not in weights
        ],
    }
    text = "; ".join(f"{what} {', '.join(names)}" for what, names in differences.items() if names)
    if not weights:
        raise CheckpointError(f"nothing in {path} fits the model: {text}")
    return Fitted(
        weights, f"{len(weights)} of {len(fields)} weights come from {path}: {text}" if text else None
    )


def _matched(loaded: Columns, fields: Fields, path: Path) -> Columns:
    """Matches the loaded weights to the model's by name.

    If they have no name in common and all their shapes agree, they are matched by order instead. Constants
    and moments may be absent.
    """
    names = [name for name in fields if name in loaded or not name.startswith(("constants.", "moments."))]
    # The weights of a user's own model are under `module.`, which its own state dict lacks.
    if loaded.keys() == {name.removeprefix("module.") for name in names}:
        return {name: loaded[name.removeprefix("module.")] for name in names}
    if loaded.keys() == set(names):
        return loaded
    same_shapes = [array.shape for array in loaded.values()] == [fields[name].shape for name in names]
    if same_shapes and loaded.keys().isdisjoint(names):
        return dict(zip(names, loaded.values(), strict=True))
    ours = ", ".join(f"{name} {list(fields[name].shape)}" for name in names)
    theirs = ", ".join(f"{name} {list(array.shape)}" for name, array in loaded.items())
    raise CheckpointError(
        f"{path} does not fit the model. It holds {theirs}; the model has {ours}{_LOOSE_HINT}"
    )
