"""Which jobs run: measurements in, actions out. No I/O and no clock."""

from governor.core.policy.adaptive import Adaptive
from governor.core.policy.base import Policy
from governor.core.policy.classic import Classic

__all__ = ["POLICIES", "Adaptive", "Classic", "Policy"]

POLICIES: dict[str, type[Policy]] = {"adaptive": Adaptive, "classic": Classic}
