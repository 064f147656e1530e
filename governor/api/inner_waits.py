"""How long each batch job has stood still because the jobs inside it were waiting.

That time does not count towards its time limit.
"""

import time
from dataclasses import dataclass, field

from governor.core.job import Job, State
from governor.jobs.registry import Registry


@dataclass
class Node:
    """A batch job, or a job inside one."""

    job: Job
    outer: "Node | None"
    inner: int = 0
    working: set[Job] = field(default_factory=set)  # the inner jobs that get somewhere
    stalled_since: float | None = None
    stalled: float = 0.0  # seconds, before that


class InnerWaits:
    def __init__(self, registry: Registry) -> None:
        self._nodes: dict[int, Node] = {}  # by pid
        registry.on_change.append(self._changed)
        registry.on_end.append(self._ended)

    def of(self, pid: int) -> float:
        if (node := self._nodes.get(pid)) is None:
            return 0.0
        self._update(node)
        return node.stalled

    def _changed(self, job: Job) -> None:
        if job.pid not in self._nodes:
            outer = self._nodes.get(job.outers[0].pid) if job.outers else None
            if not (outer or job.batch):
                return
            self._nodes[job.pid] = Node(job, outer)
            if outer:
                outer.inner += 1
        self._update(self._nodes[job.pid])

    def _ended(self, job: Job) -> None:
        if (node := self._nodes.pop(job.pid, None)) and (outer := node.outer):
            node.outer = None
            outer.inner -= 1
            outer.working.discard(job)
            self._update(outer)

    def _update(self, node: Node | None) -> None:
        """Add up the time in which a job, and each around it, has had only waiting inner jobs."""
        now = time.monotonic()
        while node:
            is_running = node.job.state is State.RUNNING or bool(node.job.slurm_id)
            is_stalled = is_running and node.inner > 0 and not node.working
            if node.stalled_since is not None:
                node.stalled += now - node.stalled_since
            node.stalled_since = now if is_stalled else None
            if node.outer and is_running and not is_stalled:
                node.outer.working.add(node.job)
            elif node.outer:
                node.outer.working.discard(node.job)
            node = node.outer
