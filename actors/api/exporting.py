"""`repertory.export`, which writes a policy that runs without Repertory."""

import json
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.objects import with_objects
from repertory.actors.api.shrinking import Evidence, int8_model
from repertory.core import optional_packages
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.errors import UsageError
from repertory.core.playing.policy import NetworkPolicy
from repertory.core.seeds import Seeds


def export(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    model: Any = None,
    name: str | None = None,
    *,
    algorithm: Any = None,
    trust: bool = False,
    int8: bool = False,
    episodes: int = 20,
    seed: int = 0,
    observations: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    env: Any = None,
) -> dict[str, Any]:
    """Writes a trained policy's greedy actions as a file that runs without Repertory or your code.

    Args:
        path: A checkpoint file, or a run directory, whose best checkpoint is taken, or else its latest.
        out: The file to write. Its name ends in `.onnx`, or in `.pt2` for `torch.export`.
        model: The `model` that `train` was given, if it cannot be imported by its name.
        name: Which policy to write, if the run had several.
        algorithm: The `algorithm` that `train` was given, if it cannot be imported by its name.
        trust: Whether a checkpoint outside its run directory may import the modules that it names.
        int8: Whether to write an ONNX file whose layers compute in 8-bit integers. Their ranges are measured
            on real observations. The arguments below are only for this.
        episodes: On how many episodes it is compared with the file that has floats.
        seed: The seed of those episodes, and of the ones that are measured.
        observations: A file of real observations, as for `distill`, in place of the environment.
        overrides: Values that replace the run's settings, by dotted key.
        env: The `env` that `train` was given, if it cannot be imported by its name.

    Returns:
        The name, dtype, shape and meaning of each of the file's `inputs` and `outputs`. The same is written
            beside the file, with `.json` added to its name. With `int8`, `comparison` has what `distill`
            returns, for the two files.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or it needs `trust`.
        ValueError: `out` cannot be written, or the policy cannot be exported.

    Example:
        ```python
        result = repertory.train("ppo.yaml", model=MyModel)
        repertory.export(result.run_dir, "policy.onnx", model=MyModel)
        ```
    """
    file = Path(out).expanduser()
    if file.suffix.lower() not in (".onnx", ".pt2") or not file.absolute().parent.is_dir():
        raise UsageError(f"the file to write should end in .onnx or .pt2, in a folder that exists; not {out}")
    if int8 and file.suffix.lower() != ".onnx":
        raise UsageError(f"an int8 policy is an ONNX file, so its name should end in .onnx; not {out}")
    if not int8 and (overrides or observations is not None or env is not None):
        raise UsageError("observations, an environment and overrides are only for an int8 export")
    with CallerState().protected(computing=True):
        settings = with_objects(overrides, env=env, model=model, algorithm=algorithm)
        loaded = LoadedCheckpoint(path, settings, trust=trust, with_env=int8)
        policy = _exportable(loaded, name)
        if int8:
            optional_packages.require("onnxruntime", "an int8 export", "int8")
        return _write(policy, file, Evidence(loaded, name, observations, episodes, seed) if int8 else None)


def _exportable(loaded: LoadedCheckpoint, name: str | None) -> NetworkPolicy:
    policy = loaded.only_network(name, Seeds(0).generator())
    wiring = policy.algorithm.wiring
    if wiring.overrides("greedy") and wiring.way(exploring=False).kind != "greedy":
        raise UsageError(
            "this algorithm has a greedy() of its own, in NumPy, which cannot be exported; give it an act()"
        )
    return policy


def _write(policy: NetworkPolicy, file: Path, for_int8: Evidence | None) -> dict[str, Any]:
    # This imports PyTorch, which a refusal need not wait for.
    from repertory.core.checkpoints.export import ExportedPolicy

    exported = ExportedPolicy(policy.algorithm, policy.network.weights.arrays)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = exported.as_onnx() if file.suffix.lower() == ".onnx" else exported.as_program()
    finally:
        logger.setLevel(level)
    result = exported.description()
    described = json.dumps(result, indent=2) + "\n"
    if for_int8:
        content, result["comparison"] = int8_model(exported, content, for_int8)
    try:
        file.write_bytes(content)
        Path(f"{file}.json").write_text(described)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
    return result
