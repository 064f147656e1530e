"""The systemd unit and the line for login shells."""

import os
import re
import shlex
from pathlib import Path

from governor.core.errors import Problem
from governor.shim import protocol

UNIT = """\
# Written by `governor install`. Change it with `systemctl edit governor`.
[Unit]
Description=Load governor

[Service]
Type=notify
Environment=GOVERNOR_SPOOL=%t/governor
ExecStart={python} -I -m governor daemon
ExecReload={python} -I -m governor ctl reload
Restart=on-failure
RestartSec=1
WatchdogSec=20
# The queue lives here, and outlasts a restart. After a stop the guardian, which has a unit of its
# own, thaws every job; an ExecStopPost would do so at each restart too.
RuntimeDirectory=governor
RuntimeDirectoryMode={mode}
RuntimeDirectoryPreserve=yes
{more}
[Install]
WantedBy={target}
"""

BATCH_UNIT = """\
# Written by `governor install`.
[Unit]
Description=Resume the governor's batch jobs
After=governor.service
# Without lingering this manager stops at logout, and would take the jobs with it.
ConditionPathExists=/var/lib/systemd/linger/%u

[Service]
Type=oneshot
ExecStart={python} -I -m governor runner
KillMode=process
{more}
[Install]
WantedBy=default.target
"""

HARDENING = """\
OOMScoreAdjust=-900
StateDirectory=governor
StateDirectoryMode=0700
# It has to write to cgroups, and to see, signal and renice every user's processes.
# The process that keeps a user's scope for jobs in place runs as that user.
CapabilityBoundingSet=CAP_DAC_OVERRIDE CAP_KILL CAP_NET_ADMIN CAP_SETGID CAP_SETUID
# NVIDIA's library makes the GPUs' device files, if it is the first to need them.
CapabilityBoundingSet=CAP_MKNOD
CapabilityBoundingSet=CAP_SYS_NICE CAP_SYS_PTRACE CAP_SYS_RESOURCE
NoNewPrivileges=yes
ProtectSystem=full
ProtectHome=read-only
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
RestrictAddressFamilies=AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service pidfd_getfd
SystemCallErrorNumber=EPERM
"""

PROFILE_MARK = "# added by `governor install`"
AT_LOGIN = "-I -m governor.cli.setup.at_login </dev/null >/dev/null 2>&1 &"


def target(for_user: bool) -> str:
    return "default.target" if for_user else "multi-user.target"


def _quoted(word: str) -> str:
    if re.search(r"[\"'\\$\x00-\x1f]", word):
        raise Problem(f"systemd cannot use {word}, for the characters in it; install elsewhere")
    return '"{}"'.format(word.replace("%", "%%"))


def _users_directories() -> str:
    """Pass on the directories that the user's shell has chosen, which their manager may lack."""
    chosen = (name for name in ("XDG_DATA_HOME", "XDG_STATE_HOME") if os.environ.get(name))
    return "".join(f"Environment={_quoted(f'{name}={os.environ[name]}')}\n" for name in chosen)


def batch_unit(python: str, for_user: bool) -> str:
    """Return the unit, for users' own managers, that resumes a batch queue after a reboot."""
    return BATCH_UNIT.format(python=_quoted(python), more=_users_directories() if for_user else "")


def unit(python: str, for_user: bool) -> str:
    return UNIT.format(
        python=_quoted(python),
        mode="0700" if for_user else "0755",
        more=_users_directories() if for_user else HARDENING,
        target=target(for_user),
    )


def profile_line(directory: Path, python: str | None) -> str:
    """Return the line that marks a login as governed, and puts wrapped programs on its PATH.

    Given a Python, a login's first shell also runs `at_login`. An agent may start thousands more.
    """
    first, mark = shlex.quote(str(directory)), protocol.SHELL_MARK.decode()
    return (
        (f'[ -n "${{{mark}:-}}" ] || ({shlex.quote(python)} {AT_LOGIN}); ' if python else "")
        + f'export {mark}="${{{mark}:-{protocol.LOGIN}}}"; '
        f'case "$PATH" in {first}:*) ;; *) export PATH={first}:"$PATH" ;; esac {PROFILE_MARK}\n'
    )


def fish_profile(directory: Path, python: str | None) -> str:
    """Return the same for fish, in which a backslash is special between single quotes too."""
    first, mark = shlex.quote(str(directory)).replace("\\", "\\\\"), protocol.SHELL_MARK.decode()
    start = f"/bin/sh -c '\"$0\" {AT_LOGIN}' {shlex.quote(python or '')}"
    return (
        f"{PROFILE_MARK}\nif status is-login\n"
        + (f"    set -q {mark}; or {start}\n" if python else "")
        + f"    set -q {mark}; or set -gx {mark} {protocol.LOGIN}\n"
        f'    test "$PATH[1]" = {first}; or set -gx PATH {first} $PATH\nend\n'
    )
