"""A real Slurm, whose nodes are hosts of a `Network`. The first also has the controller."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.launch import ROOT

CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[1-{nodes}] CPUs=8 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, network, nodes):
        names = [f"node{number + 1}" for number in range(nodes)]
        hosts = [network.add(name) for name in names]
        self._folder = folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))  # short, for the sockets in it
        for name in names:
            (folder / name).mkdir()
        (folder / "cgroup.conf").write_text(
            "CgroupPlugin=cgroup/v1\n"
        )  # This one needs nothing until it is used.
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, nodes=nodes))
        (folder / "hosts").write_text("".join(f"{network.address(name)} {name}\n" for name in names))
        # `ip netns exec` has given each command mounts of its own.
        named = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', folder / "hosts"]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = ["env", f"SLURM_CONF={folder}/slurm.conf", f"PATH={path}", f"PYTHONPATH={ROOT}"]
        self._on = [[*host, *named, *environment] for host in hosts]
        self._log = folder / "log"
        # A node has process ids of its own, so that all that Slurm started there ends with it.
        apart = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@" & wait', "node"]
        commands = [
            [*self._on[0], *apart, "slurmctld", "-D"],
            *([*on, *apart, "slurmd", "-D"] for on in self._on),
        ]
        with self._log.open("w") as log:
            self._daemons = [subprocess.Popen(words, stdout=log, stderr=log) for words in commands]

    def run(self, *words):
        done = subprocess.run([*self._on[0], *words], capture_output=True, text=True, check=False)
        assert not done.returncode, done.stderr + self._log.read_text()
        return done.stdout

    def submit(self, *words):
        return self.run("sbatch", "--parsable", *words).strip()

    def output(self, job):
        path = Path(f"slurm-{job}.out")
        return path.read_text() if path.exists() else ""

    def until(self, job, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"{self.output(job)}\n{self._log.read_text()}"
            time.sleep(0.2)
        return result

    def wait(self, job, seconds=90):
        """Returns the job's exit status."""
        pattern = r"(?s)JobState=(?:COMPLETED|FAILED).*\bExitCode=(\d+)"
        return int(
            self.until(job, lambda: re.search(pattern, self.run("scontrol", "show", "job", job)), seconds)[1]
        )

    def close(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
