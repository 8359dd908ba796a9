"""`python -m bench.peers.install` makes an environment for each peer under .peers/."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".peers"
TORCH = "torch==2.13.0"
REQUIREMENTS = {
    "sb3": ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "ale-py==0.12.1", "opencv-python-headless"],
    "sbx": ["sbx-rl==0.28.0", "jax==0.10.2"],
    "tianshou": ["tianshou==2.1.0", "cpprb==11.0.0"],
    "d3rlpy": ["d3rlpy==2.8.1", "minari[hdf5]", "pillow"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2"],
    "rllib": ["ray[rllib]==2.61.0"],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium", "setuptools"],
    "first": [f"git+{ROOT.as_uri()}@47fa2c622edd637351b20443c6661e32c773d465"],  # Repertory's first release
    "fastapi": ["fastapi==0.170.9", "uvicorn[standard]==0.58.0"],
    "sf": ["sample-factory==2.1.1", "setuptools<80"],
}


def python(peer: str) -> Path:
    return HOME / peer / "bin/python"


def installed(peer: str) -> bool:
    stamp = HOME / peer / "installed"
    return stamp.exists() and stamp.read_text().split() == REQUIREMENTS[peer]


def install(peer: str) -> None:
    if not installed(peer):
        print(f"installing {' '.join(REQUIREMENTS[peer])}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", HOME / peer], check=True)
        for packages in ([TORCH], REQUIREMENTS[peer]):  # torch first, so that no peer picks another
            subprocess.run([python(peer), "-m", "pip", "install", "--quiet", *packages], check=True)
        (HOME / peer / "installed").write_text("\n".join(REQUIREMENTS[peer]))


if __name__ == "__main__":
    for name in sys.argv[1:] or REQUIREMENTS:
        install(name)
