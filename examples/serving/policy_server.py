"""The serving side of `deploy_policy.py`: it runs an exported policy with only onnxruntime and NumPy.

It reads an observation from each line of its input, as JSON, and answers with the action.

    echo "[0.0, 0.1, 0.05, 0.2]" | python examples/serving/policy_server.py policy.onnx
"""

import json
import sys

import numpy as np
import onnxruntime


def main() -> None:
    session = onnxruntime.InferenceSession(sys.argv[1])
    for line in sys.stdin:
        # The file takes any number of rows. `policy.onnx.json` lists its inputs and outputs.
        observations = np.array([json.loads(line)], np.float32)
        (actions,) = session.run(["action"], {"observation": observations})
        print(json.dumps(actions[0].tolist()), flush=True)


if __name__ == "__main__":
    main()
