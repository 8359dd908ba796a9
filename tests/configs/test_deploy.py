"""The files for Kubernetes, Docker and Slurm. Slurm runs here, and of the others only their commands."""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from repertory.actors.run_directory.directory import RunDirectory
from tests.support.launch import ROOT, Command
from tests.support.slurm import Slurm

CONFIGS = ROOT / "configs"
MANIFESTS = [
    manifest
    for path in sorted(CONFIGS.glob("kubernetes/*"))
    for manifest in YAML(typ="safe").load_all(path.read_text().replace("@KEY@", secrets.token_hex(32)))
]
KINDS = {manifest["kind"]: manifest for manifest in MANIFESTS}
DEPLOYMENTS = {each["metadata"]["name"]: each for each in MANIFESTS if each["kind"] == "Deployment"}
DOCKERFILE = (CONFIGS / "docker/Dockerfile").read_text()
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def start(words):
    """`Command` adds words of its own, which the shell leaves unused."""
    return Command(Path.cwd(), "unused", prefix=["sh", "-c", f"exec {shlex.join(map(str, words))}"])


def mounting(mounts, names):
    """The words that run a command with these folders under /mnt, and these names resolving."""
    Path("hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    steps = [
        ["mount", "--bind", Path("hosts").absolute(), "/etc/hosts"],
        ["mount", "-t", "tmpfs", "none", "/mnt"],
    ]
    for folder, point, read_only in mounts:
        steps += [["mkdir", point], ["mount", "-o", "bind,ro" if read_only else "bind", folder, point]]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "mounting", "env", f"PATH={PATH}"]


class Pod:
    """A pod's one container, on a host of its own, with its volumes where the manifest mounts them."""

    def __init__(self, workload, network, name):
        spec = workload["spec"]["template"]["spec"]
        (self.container,) = spec["containers"]
        host, volumes = network.add(name), {volume["name"]: volume for volume in spec["volumes"]}
        mounts = [
            (self._folder(volumes[mount["name"]]), mount["mountPath"], mount.get("readOnly"))
            for mount in self.container["volumeMounts"]
        ]
        names = {KINDS["Service"]["metadata"]["name"]: network.address("head")}
        self._inside = [*host, *mounting(mounts, names), "env", f"--chdir={self.container['workingDir']}"]
        self._address = network.address(name)

    @staticmethod
    def _folder(volume):
        kind, field, key = next(
            each
            for each in [
                ("PersistentVolumeClaim", "persistentVolumeClaim", "claimName"),
                ("ConfigMap", "configMap", "name"),
                ("Secret", "secret", "secretName"),
            ]
            if each[1] in volume
        )
        assert volume[field][key] == KINDS[kind]["metadata"]["name"]
        (folder := Path(kind).absolute()).mkdir(exist_ok=True)
        for name, text in (KINDS[kind].get("data") or KINDS[kind].get("stringData") or {}).items():
            (folder / name).write_text(text)
        return folder

    def start(self):
        return start([*self._inside, *self.container["args"]])

    def passes(self, name):
        probe = self.container[f"{name}Probe"]
        if "exec" in probe:
            words = probe["exec"]["command"]
        else:
            ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
            words = ["bash", "-c", f": </dev/tcp/{self._address}/{ports[probe['tcpSocket']['port']]}"]
        return subprocess.run([*self._inside, *words], capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_a_manifest_fits_the_kubernetes_schema(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"metadata": {"nmae": "x"}}, "1.34", strict=True)


def test_the_selectors_find_their_pods():
    service, head, guard = (KINDS[kind]["spec"] for kind in ("Service", "Job", "NetworkPolicy"))
    assert service["selector"] == head["template"]["metadata"]["labels"]
    for deployment in (each["spec"] for each in DEPLOYMENTS.values()):
        labels = deployment["template"]["metadata"]["labels"]
        assert deployment["selector"]["matchLabels"] == labels
        assert guard["podSelector"]["matchLabels"].items() <= labels.items() & service["selector"].items()
    (port,), (exposed,) = service["ports"], head["template"]["spec"]["containers"][0]["ports"]
    assert (port["targetPort"], port["port"]) == (exposed["name"], exposed["containerPort"])


def test_the_pods_train_resume_after_an_eviction_and_leave_a_finished_run_alone(network, closing):
    head = Pod(KINDS["Job"], network, "head")
    worker, shard = (
        Pod(DEPLOYMENTS[f"repertory-{name}"], network, name) for name in ("collectors", "shards")
    )
    run = RunDirectory("PersistentVolumeClaim/run")
    # CartPole still, but slow while the gate is there, so that the run cannot end before the eviction.
    (gate := Path("gate").absolute()).touch()
    config, gated = (
        Path("ConfigMap/run.yaml"),
        f"factory: 'tests.support.envs:Gated', kwargs: {{gate: {gate}}}",
    )
    assert "id: CartPole-v1" in config.read_text()
    config.write_text(config.read_text().replace("id: CartPole-v1", gated) + "learner: {hosts: 2}\n")
    others = [closing(each.start()) for each in (worker, shard)]
    assert not head.passes("startup") and not head.passes("liveness") and not worker.passes("readiness")

    first = closing(head.start())
    first.until(lambda: run.read_status()["updates"])
    assert all(map(head.passes, ("startup", "readiness", "liveness"))) and shard.passes("readiness")
    first.until(lambda: worker.passes("readiness"))
    first.process.send_signal(signal.SIGTERM)
    first.wait(143)
    gate.unlink()
    assert not head.passes("readiness")
    os.utime(run.status, (0, 0))
    assert not head.passes("liveness")

    steps = run.read_status()["env_steps"]
    assert "env_steps: 200000" in run.config.read_text()
    run.config.write_text(run.config.read_text().replace("env_steps: 200000", f"env_steps: {steps + 2000}"))
    second = closing(head.start())
    second.wait()
    assert f"resuming at {steps:,} env steps" in second.output
    assert "training on 2 of 2 hosts: the head, shards" in second.output
    assert run.read_status()["status"] in ("solved", "finished") and run.read_status()["env_steps"] > steps

    summary, third = run.summary.read_text(), closing(head.start())
    third.wait()
    assert run.summary.read_text() == summary and third.output.startswith(("solved", "finished"))
    for other in others:
        other.process.send_signal(signal.SIGTERM)
        other.wait(143)


def test_the_image_is_given_what_the_package_is_built_from_and_its_command_works(closing):
    copied = {
        word
        for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE)
        for word in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert copied >= {"actors", "core", "native", "configs"} and all(
        (ROOT / name).exists() for name in copied
    )
    default = json.loads(re.findall(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[0])
    container = closing(start(["env", f"PATH={PATH}", *default, "--check"]))
    container.wait()
    assert "CartPole-v1" in container.output


def test_the_slurm_script_saves_when_it_is_signalled_and_resumes_with_shards(network, closing):
    if not shutil.which("slurmd"):
        pytest.skip("Slurm is not installed")
    slurm = closing(Slurm(network, nodes=2))
    Path("project").mkdir()
    Path("project/mine.py").write_text("from tests.support.envs import Trace\n")
    Path("project/run.yaml").write_text(
        "env: {factory: 'mine:Trace'}\npolicy: {algorithm: dqn}\ncollector: {count: 0}\nevaluator: {episodes: 0}"
    )
    run, script = RunDirectory("run"), ["--nodes=2", "--cpus-per-task=1", CONFIGS / "slurm/train.sbatch"]

    job = slurm.submit(*script, "project/run.yaml", "run")
    slurm.until(job, lambda: run.read_status()["updates"])
    slurm.run("scancel", "--batch", "--signal=TERM", job)  # as the script asks for before its time limit
    assert slurm.wait(job) == 143 and "node2 attached 1 collector(s)" in slurm.output(job)

    steps = run.read_status()["env_steps"]
    job = slurm.submit(*script, "--learner", "project/run.yaml", "run", f"stop.env_steps={steps + 1500}")
    assert slurm.wait(job) == 0 and run.read_status()["status"] == "finished"
    assert f"resuming at {steps:,} env steps" in slurm.output(job) and "the head, node2" in slurm.output(job)
    job = slurm.submit(*script, "project/run.yaml", "run")
    assert slurm.wait(job) == 0 and slurm.output(job).startswith("finished")
