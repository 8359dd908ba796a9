"""`repertory.export`, which writes a policy that runs without Repertory."""

import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.objects import with_objects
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
) -> dict[str, Any]:
    """Writes a trained policy's greedy actions as a file that runs without Repertory or your code.

    Args:
        path: A checkpoint file, or a run directory, whose best checkpoint is taken, or else its latest.
        out: The file to write. Its name ends in `.onnx`, or in `.pt2` for `torch.export`.
        model: The `model` that `train` was given, if it cannot be imported by its name.
        name: Which policy to write, if the run had several.
        algorithm: The `algorithm` that `train` was given, if it cannot be imported by its name.
        trust: Whether a checkpoint outside its run directory may import the modules that it names.

    Returns:
        The name, dtype, shape and meaning of each of the file's `inputs` and `outputs`. The same is written
            beside the file, with `.json` added to its name.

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
    with CallerState().protected(computing=True):
        overrides = with_objects({}, env=None, model=model, algorithm=algorithm)
        policy = _exportable(LoadedCheckpoint(path, overrides, trust=trust, with_env=False), name)
        return _write(policy, file)


def _exportable(loaded: LoadedCheckpoint, name: str | None) -> NetworkPolicy:
    (_, policy), *others = loaded.agents(name, Seeds(0).generator())
    if others:
        raise UsageError("this policy is a mixture; export its members, from checkpoints/league, one by one")
    wiring = policy.algorithm.wiring
    if wiring.overrides("greedy") and wiring.way(exploring=False).kind != "greedy":
        raise UsageError(
            "this algorithm has a greedy() of its own, in NumPy, which cannot be exported; give it an act()"
        )
    return policy


def _write(policy: NetworkPolicy, file: Path) -> dict[str, Any]:
    # This imports PyTorch, which a refusal need not wait for.
    from repertory.core.checkpoints.export import ExportedPolicy

    exported = ExportedPolicy(policy.algorithm, policy.network.weights.arrays)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            exported.save(file)
        Path(f"{file}.json").write_text(json.dumps(exported.description(), indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
    finally:
        logger.setLevel(level)
    return exported.description()
