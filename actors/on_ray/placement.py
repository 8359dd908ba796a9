"""Runs one run's jobs on a Ray cluster: the head first, and then its shards and its Ray groups."""

import contextlib
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
import ray

from repertory.actors.on_ray import cluster
from repertory.actors.on_ray.code_bundle import CodeBundle
from repertory.actors.on_ray.job_handle import HEAD_NAME, JobHandle
from repertory.actors.on_ray.jobs import Begun, Ended, HeadJob, HostJob
from repertory.actors.on_ray.resources import Demand
from repertory.actors.runtime.output.streams import tell
from repertory.actors.session.signals import Signals
from repertory.core.errors import RunError

_STOP_SECONDS = 10  # the time that jobs have to end by themselves, before their actors are killed


@dataclass
class _RayGroup:
    """One of the run's Ray groups or shards, across all the jobs that replace one another in it."""

    name: str
    shard: bool = False
    job: JobHandle | None = None
    start_at: float = 0  # the earliest time for its next job
    loss_times: list[float] = field(default_factory=list)  # when its recent jobs were lost


class Placement:
    """Starts the head and its Ray groups, replaces a Ray group that is lost, and stops them all at the end.

    Attributes:
        failure: Why the Ray groups could not go on, if they could not. The head is then asked to stop.
    """

    def __init__(self, head_job: HeadJob, demand: Demand, bundle: CodeBundle, signals: Signals) -> None:
        self.failure: str | None = None
        self._head_job = head_job
        self._demand = demand
        self._bundle = bundle
        self._signals = signals
        self._config = head_job.loaded.config
        self._ray_groups = [_RayGroup(f"shard {index + 1}", shard=True) for index in range(demand.shards)]
        self._ray_groups += [_RayGroup(f"group {index}") for index in range(demand.groups)]
        self._payloads: dict[bool, object] = {}  # one for all shards and one for all others, once needed

    def run(self, head_nodes: Sequence[str]) -> Ended:
        """Runs the head on one of these nodes until it ends, and returns how it ended.

        Raises:
            Interrupted: A signal to the launcher ended the head before it could say how it ended.
            RunError: The head was lost.
        """
        need = self._demand.head
        if self._head_job.check:
            need = need._replace(cpus=0)
        payload = self._put_payload(self._head_job)
        head = JobHandle(HEAD_NAME, payload, need, quiet=self._head_job.quiet, **cluster.among(head_nodes))
        try:
            self._watch(head, head_nodes)
        finally:
            _stop_all([head, *self._group_jobs()])
        # A signal that the launcher did not send, as when a node is drained, is no clean end.
        stop_was_wanted = self._signals.received or self.failure
        if head.ended and (stop_was_wanted or not head.ended.signalled):
            return head.ended
        self._signals.raise_if_received()
        advice = f"; continue with `repertory launch --resume {head.begun.run_dir}`" if head.begun else ""
        raise RunError(f"the head was lost: {head.gone}{advice}")

    def _put_payload(self, job: HeadJob | HostJob) -> object:
        """Puts what `jobs.main` needs for a job in Ray's object store, and returns a reference to it."""
        return ray.put(pickle.dumps((self._bundle, Path.cwd(), cloudpickle.dumps(job))))

    def _group_jobs(self) -> list[JobHandle]:
        return [group.job for group in self._ray_groups if group.job]

    def _watch(self, head: JobHandle, head_nodes: Sequence[str]) -> None:
        """Keeps the Ray groups running until the head has gone. A signal or a failure stops the head."""
        stopping = False
        while not head.gone:
            JobHandle.poll_all([head, *self._group_jobs()])
            head_is_waiting = not head.placed and not head.gone
            if head_is_waiting and cluster.nodes().keys().isdisjoint(head_nodes):
                head.gone = "every node that could hold it has left the cluster"
            if not head.begun:
                self._signals.raise_if_received()
            if not head.begun or head.gone or stopping:
                continue
            self._signals.graceful = True  # There is a run to save, so a signal must not interrupt this loop.
            if self._signals.received or self.failure:
                stopping = True
                head.signal(signal.SIGTERM)
            else:
                for group in self._ray_groups:
                    self._supervise(group, head.begun)

    def _supervise(self, group: _RayGroup, begun: Begun) -> None:
        """Starts a Ray group's job if one is due, or acts on the end of the job that it has."""
        job = group.job
        now = time.monotonic()
        if job is None:
            if now >= group.start_at:
                group.job = self._start_group(group, begun)
        elif job.ended and job.ended.error:  # It has used up its own restarts, or could never work.
            self.failure = f"{group.name} failed: {job.ended.error}"
        elif job.gone and not job.ended:
            self._on_lost(group, job.gone, begun, now)

    def _start_group(self, group: _RayGroup, begun: Begun) -> JobHandle:
        assert begun.address
        need = self._demand.head if group.shard else self._demand.group
        if group.shard not in self._payloads:
            count = None if group.shard else self._config.cluster.ray.collectors
            job = HostJob(begun.address, begun.key, count, group.shard, need.cpus)
            self._payloads[group.shard] = self._put_payload(job)
        payload = self._payloads[group.shard]
        return JobHandle(group.name, payload, need, quiet=self._head_job.quiet, scheduling_strategy="SPREAD")

    def _on_lost(self, group: _RayGroup, cause: str, begun: Begun, now: float) -> None:
        """Sets a time to replace a Ray group's job, or fails the run if it has been lost too often."""
        budget = self._config.supervision
        group.job = None
        group.loss_times = [then for then in group.loss_times if now - then < budget.window]
        group.loss_times.append(now)
        if len(group.loss_times) > budget.max_restarts:
            self.failure = (
                f"{group.name} was lost {len(group.loss_times)} time(s) in {budget.window:g} s, more than"
                f" supervision.max_restarts allows; the last time, {cause}"
            )
            return
        group.start_at = now if group.shard else now + self._seconds_until_room(begun, now)
        text = f"{group.name} was lost and is being replaced: {cause}"
        tell(text, sys.stderr)
        with contextlib.suppress(OSError), (begun.run_dir / "logs/commander.log").open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=log)

    def _seconds_until_room(self, begun: Begun, now: float) -> float:
        """Returns how long a replacement must wait, to be sure that the head has room for its collectors.

        The head keeps a lost Ray group's room until that has been silent for `cluster.timeout`.
        """
        settings = self._config.cluster
        kept_seconds = settings.timeout + 2
        loss_times = [then for group in self._ray_groups for then in group.loss_times]
        still_kept = sum(now - then < kept_seconds for then in loss_times)
        needed = settings.ray_collectors + still_kept * settings.ray.collectors
        return 0 if needed <= begun.max_attached else kept_seconds


def _stop_all(jobs: list[JobHandle]) -> None:
    """Interrupts the jobs, gives them a while to end, and releases their reservations."""
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        for job in jobs:
            if not job.gone:
                job.signal(signal.SIGINT)  # To a head that is already stopping, this is the second Ctrl-C.
        while any(job.placed and not job.gone for job in jobs) and time.monotonic() < deadline:
            JobHandle.poll_all(jobs)
    finally:
        for job in jobs:
            job.release()
