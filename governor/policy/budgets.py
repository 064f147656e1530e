"""Users' and workspaces' budgets of CPUs, which limit what starts."""

from governor.core import text
from governor.core.job import Job
from governor.core.workspace import is_user, whose
from governor.policy.activity import BUSY_ABOVE
from governor.policy.cpus import SLACK, Cpus
from governor.policy.ledger import Obstacle, Resource


class Budgets(Resource):
    def __init__(self, cpus: Cpus) -> None:
        self.cpus = cpus

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        for workspace in () if job.heavy else job.workspaces:
            if (most := workspace.budget.cpus) and not self._fits(job, workspace.id, most):
                reason = f"its {whose(workspace.id)} has a budget of {text.cpus(most)}"
                return Obstacle(
                    self, reason, workspace is job.workspaces[0] or is_user(workspace.id)
                )
        return None

    def _fits(self, job: Job, workspace: str, most: float) -> bool:
        """One job always runs, since heavy work may never end, or may be waiting for it."""
        cpus = self.cpus
        family = cpus.activity.family(job)
        others = {j: cpus.counts[j].cpus for j in cpus.within.get(workspace, ()) if j not in family}
        if sum(count for each, count in others.items() if not each.heavy) <= min(
            BUSY_ABOVE, most / 2
        ):
            return True
        return sum(others.values()) + min(job.stated_cpus or 1.0, most) - 1 < most - SLACK
