"""Terminals that no profile has marked, and `install --user` in a real ssh login."""

import pytest
from guest import COMPILE, WAIT_S, not_heavy, until

UNMARKED = "env -u GOVERNOR_SHELL"


@pytest.mark.parametrize(
    "terminal",
    [
        f"tmux new -d '{COMPILE}'",
        f"tmux new -d zsh -fc '{COMPILE}'",
        f"tmux new -d fish -Nc '{COMPILE}'",
    ],
    ids=["tmux", "zsh", "fish"],
)
def test_the_systems_daemon_governs_a_terminal_that_has_read_no_profile(guest, terminal):
    guest.run("governor ctl set -L 0")
    guest.log_in().run(f"{UNMARKED} {terminal}")
    [job] = until(lambda: not_heavy(guest.queue()), "the compile to be queued")
    until(lambda: guest.is_frozen(job["pid"]), "it to be frozen")


def test_a_zsh_login_finds_what_the_admin_wraps(guest):
    path = guest.log_in().run("env -i PATH=/usr/bin:/bin zsh -lc 'echo $PATH'")
    assert path.startswith("/usr/local/lib/governor/bin:")


@pytest.fixture
def no_system_profile(guest):
    """The system's install marks each login first, and a user's own profile then does nothing."""
    guest.run("mv /etc/profile.d/zz-governor.sh /run")
    yield
    guest.run("mv /run/zz-governor.sh /etc/profile.d")


@pytest.mark.usefixtures("no_system_profile")
@pytest.mark.parametrize("is_new", [False, True], ids=["the same login", "a new login"])
def test_a_users_own_service_moves_an_ssh_logins_compilers_to_the_tree(guest, is_new):
    guest.run("systemctl stop governor")
    first = guest.log_in()
    first.run("governor install --user", seconds=3 * WAIT_S)
    first.run("governor ctl set -L 0")
    login = guest.log_in() if is_new else first
    until(lambda: guest.succeeds(f"pgrep -f '[j]obs.anchor {login.scope}'"), "the login's anchor")
    login.start(COMPILE)
    [job] = until(lambda: not_heavy(first.governor("queue")), "the compile to be queued")
    until(lambda: guest.is_frozen(job["pid"]), "it to be frozen")
    assert guest.is_in_a_tree(job["pid"])

    first.run("governor uninstall --user")
    until(lambda: not guest.succeeds("pgrep -f '[j]obs.anchor'"), "the anchors to end")
