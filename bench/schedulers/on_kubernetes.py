"""Applies the manifests to a real Kubernetes control plane, and has its controllers make and place the pods.

It needs etcd, kubectl, kube-apiserver, kube-controller-manager and kube-scheduler on the PATH, and runs them
in a network namespace. The one node is only declared, so no container is started.
"""

import contextlib
import json
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.launch import ROOT
from tests.support.network import Network

_MANIFESTS = ROOT / "configs/kubernetes"
_ROOM = {"cpu": "64", "memory": "64Gi", "pods": "110"}
_NODE = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}, "status": {"capacity": _ROOM}}
_VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "disk"},
    "spec": {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": "/none"},
    },
}


class ControlPlane:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        network = stack.enter_context(contextlib.closing(Network()))
        self._prefix = network.add("control")
        self._folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        token, key, self._config = secrets.token_hex(16), folder / "key.pem", folder / "kubeconfig"
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        self._config.write_text(json.dumps(config))

        def start(*words: str) -> None:
            log = stack.enter_context((folder / f"{words[0]}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([*self._prefix, *words], stdout=log, stderr=log))
            stack.callback(process.kill)

        start("etcd", f"--data-dir={folder}/etcd")
        start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={network.address('control')}",
            f"--cert-dir={folder}/certificates",
            f"--token-auth-file={folder}/tokens",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--service-account-issuer=https://127.0.0.1:6443",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        until(lambda: not self._kubectl("get", "--raw", "/readyz").returncode)
        common = f"--kubeconfig={self._config}", "--leader-elect=false", "--secure-port=0"
        start("kube-controller-manager", *common, "--controllers=*,-node-lifecycle-controller")
        start("kube-scheduler", *common)

    def _kubectl(self, *words: str, given: str = "") -> subprocess.CompletedProcess[str]:
        options = f"--kubeconfig={self._config}", f"--cache-dir={self._folder}/cache"
        command = [*self._prefix, "kubectl", *options, *words]
        return subprocess.run(command, input=given, capture_output=True, text=True, check=False)

    def kubectl(self, *words: str, given: str = "") -> str:
        """Returns what a command prints. It must succeed without a warning."""
        done = self._kubectl(*words, given=given)
        assert not done.returncode and not done.stderr, done.stderr
        return done.stdout

    def placed(self, role: str) -> list[str]:
        """Returns the names of the pods in a role that have been given a node, and have not ended."""
        pods = json.loads(self.kubectl("get", "pods", "--selector", f"role={role}", "--output", "json"))[
            "items"
        ]
        running = (pod for pod in pods if pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending")
        return [pod["metadata"]["name"] for pod in running]

    def end(self, pod: str, status: int) -> None:
        """Reports, as the node would, that the head's container has exited."""
        container = {"name": "head", "image": "", "imageID": "", "ready": False, "restartCount": 0}
        states = [container | {"state": {"terminated": {"exitCode": status}}}]
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": states}})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--patch", patch)


def until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return result


def main() -> None:
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(stack)
        print(json.loads(plane.kubectl("get", "--raw", "/version"))["gitVersion"])
        for declared in (_NODE, _VOLUME):
            plane.kubectl("create", "-f", "-", given=json.dumps(declared))
        plane.kubectl("taint", "node", "node", "node.kubernetes.io/not-ready-")

        secret = (_MANIFESTS / "secret.yaml.in").read_text().replace("@KEY@", secrets.token_hex(32))
        plane.kubectl("create", "-f", "-", given=secret)
        for _ in range(2):  # Applying them again must do no harm.
            print(plane.kubectl("apply", "--validate=strict", "-f", str(_MANIFESTS)))
        plane.kubectl("scale", "deployment", "repertory-shards", "--replicas", "2")
        until(lambda: [len(plane.placed(role)) for role in ("head", "collectors", "shards")] == [1, 2, 2])
        print(plane.kubectl("get", "pods", "--output", "wide"))

        (first,) = plane.placed("head")
        plane.end(first, 1)
        (second,) = until(lambda: plane.placed("head"))
        print("a head that failed was replaced")
        plane.end(second, 2)
        until(lambda: "PodFailurePolicy" in plane.kubectl("get", "job", "repertory-head", "--output", "json"))
        print("a head whose config was refused ended the Job")


if __name__ == "__main__":
    main()
