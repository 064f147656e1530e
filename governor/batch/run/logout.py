"""Keeping the runner alive after its user logs out.

systemd-logind leaves a login's processes alone, unless `KillUserProcesses` is set. The user's own
manager is stopped after the last logout, with all that is under it, unless the user lingers.
"""

import os
import re
from contextlib import suppress

from governor.batch.store import limits
from governor.linux import proc, users
from governor.systemd import systemd

ADVICE = (
    "this system ends your jobs when you log out; to prevent that, run `loginctl enable-linger`"
)


def _lingers() -> bool:
    return os.path.exists(f"/var/lib/systemd/linger/{users.look_up(os.geteuid())}")


def _is_under(unit: bytes) -> bool:
    return re.search(rb"/user-\d+\.slice/" + unit, proc.cgroups(os.getpid())) is not None


def _logind_kills() -> bool:
    from governor.systemd import manager

    with suppress(OSError), manager.connect(None) as logind:
        return logind.kills_at_logout(os.geteuid())
    return False


def _needs_lingering() -> bool:
    return _is_under(rb"user@") or (_is_under(rb"session-") and _logind_kills())


def _may_move() -> bool:
    """Whether a scope of the user's manager would be under all of this process's limits."""
    kept = (b"/user.slice", b"/user-%d.slice" % os.geteuid(), b"/user@%d.service" % os.geteuid())
    own = limits.of(os.getpid())
    return _is_under(b"") and all(limit.cgroup.endswith(kept) for limit in own)


def is_fatal() -> bool:
    """Whether a runner that starts here will be killed at logout."""
    return not _lingers() and _needs_lingering()


def leave_login() -> None:
    """Move to a scope of our own, unless it is safer to stay in the login's."""
    if _may_move() and (_lingers() or _needs_lingering()):
        systemd.enter_own_scope("governor-batch")
