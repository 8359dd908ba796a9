"""`learner.load`: the weights that a new run starts from."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors

from core.columns import Columns, Fields
from core.config.sections import Config, PolicySettings
from core.errors import CheckpointError, ConfigError
from core.saved import find_checkpoint


def read_initial(path: Path, models: Mapping[str, Fields]) -> dict[str, Columns]:
    """Each policy's weights, from a checkpoint, a run directory or a plain PyTorch state dict."""
    if not path.exists():
        raise CheckpointError(f"there is no file {path}")
    if (state_dict := _state_dict(path)) is not None:
        return {name: _fitted(state_dict, fields, path) for name, fields in models.items()}
    saved = {name: policy.weights for name, policy in find_checkpoint(path).policies.items()}
    if len(saved) == 1:
        saved = dict.fromkeys(models, *saved.values())
    if missing := models.keys() - saved.keys():
        raise CheckpointError(f"{path} has no policy {', '.join(missing)}; it has {', '.join(saved)}")
    return {name: _fitted(saved[name], fields, path) for name, fields in models.items()}


def starting_weights(config: Config, models: Mapping[str, Fields]) -> dict[str, Columns]:
    """Of the policies that have a `load` of their own, or `learner.load`."""
    weights: dict[str, Columns] = {}
    for name, fields in models.items():
        policy = config.entry(name)
        key = f"policies.{name.partition('.')[0]}.load" if policy.load else "learner.load"
        if path := policy.load or config.learner.load:
            try:
                weights |= read_initial(Path(path), {name: fields})
                if policy.frozen:
                    _require_same_kind(Path(path), name, policy.settings)
            except CheckpointError as error:
                raise ConfigError(f"{key}: {error}", key) from None
    return weights


def _require_same_kind(path: Path, name: str, settings: PolicySettings) -> None:
    """Weights that go on training can adapt to another activation. Frozen ones would just be wrong."""
    if _state_dict(path) is None:
        saved = find_checkpoint(path)
        if saved.league and saved.config["league"]["opponents"] == "psro":
            raise CheckpointError(f"{path} is a mixture; load one of its checkpoints/league")
        name = name if name in saved.policies else next(iter(saved.policies))
        theirs, ours = saved.settings_of(name), settings.model_dump()
        for key, then, now in (
            ("algorithm", theirs["algorithm"], ours["algorithm"]),
            ("model.activation", theirs["model"]["activation"], ours["model"]["activation"]),
            ("scale_actions", theirs.get("scale_actions"), ours.get("scale_actions")),
        ):
            if then != now and (then or now):
                raise CheckpointError(f"{path} was trained with {key} {then}; give the policy the same")


def _state_dict(path: Path) -> Columns | None:
    """None for Repertory's own formats."""
    if path.is_dir():
        return None
    try:
        with safetensors.safe_open(path, framework="np") as file:
            ours = "repertory_format" in (file.metadata() or {})
            return None if ours else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        pass
    import torch

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        loaded = None
    if isinstance(loaded, Mapping) and isinstance(loaded.get("model"), Mapping):  # as nerveX saves one
        loaded = loaded["model"]
    if not (
        isinstance(loaded, Mapping) and all(isinstance(value, torch.Tensor) for value in loaded.values())
    ):
        raise CheckpointError(f"{path} is neither a whole checkpoint nor a state dict of tensors")
    return {name: (t.float() if t.is_floating_point() else t).detach().numpy() for name, t in loaded.items()}


def _fitted(given: Columns, fields: Fields, path: Path) -> Columns:
    """By name, or else by order if every shape agrees. Absent constants and moments start at 0."""
    constants = {
        name: np.zeros(f.shape, f.dtype)
        for name, f in fields.items()
        if name.startswith(("constants.", "moments."))
    }
    names = [name for name in fields if name in given or name not in constants]
    if given.keys() == {name.removeprefix("module.") for name in names}:
        given = {name: given[name.removeprefix("module.")] for name in names}
    elif given.keys() != set(names):
        if given.keys() & set(names) or [a.shape for a in given.values()] != [fields[n].shape for n in names]:
            ours = ", ".join(f"{name} {list(fields[name].shape)}" for name in names)
            theirs = ", ".join(f"{name} {list(array.shape)}" for name, array in given.items())
            raise CheckpointError(f"{path} does not fit the model. It holds {theirs}; the model has {ours}")
        given = dict(zip(names, given.values(), strict=True))
    for name, array in given.items():
        if array.shape != fields[name].shape:
            raise CheckpointError(
                f"{path} does not fit the model: {name} is {array.shape}, not {fields[name].shape}"
            )
        if not np.isfinite(array).all():
            raise CheckpointError(f"{path} holds NaN or infinity in {name}")
    return constants | given
