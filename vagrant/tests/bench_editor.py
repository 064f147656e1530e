"""The editor's slowdown beside four busy loops, for a user with no root, under systemd-oomd.

This is a benchmark, which runs only when it is named: see docs/benchmarks.md.
"""

import re

import pytest
from guest import PROGRAMS, until

LOOPS = f"sh -c 'for n in 1 2 3 4; do sh {PROGRAMS}/spin & done'"
TYPIST = f"python3 {PROGRAMS}/typist.py"
SETTLE_S = 15  # on an emulated CPU, for starting up and for the daemon to find the loops
GNOME_TERMINAL = "app-org.gnome.Terminal.slice"


def slowdown(login, scene: str, editor, settle: int) -> str:
    """Start the loops in a login, and measure them from wherever the scene has its editor."""
    if scene == "a server":
        for _ in range(4):
            login.run(f"kill -USR1 {login.start_editor()}")
    elif "agent" in scene:
        login.type(f"{TYPIST} {LOOPS}")
    else:
        login.run(LOOPS)
    if scene == "the agent itself":
        typing = login
    else:
        typing = editor
        editor.type(f"LOAD=off {TYPIST}")
    login.guest.run(f"sleep {settle}; touch {login.home}/type")
    return until(lambda: re.search(r"slowdown=(\S+)", typing.screen()), "the editor")[1]


@pytest.mark.parametrize("governed", [False, True], ids=["nothing", "governor"])
@pytest.mark.parametrize(
    "scene",
    ["GNOME Terminal", "an agent's tools", "the agent itself", "VS Code", "a server", "ssh"],
)
def test_editor(guest, no_root_daemon, oomd, capsys, scene, governed):
    terminal, editor = guest.log_in(), guest.log_in()
    if scene == "VS Code":
        editor.enter_app_scope("editor")
        guest.run(f"echo {terminal.run('echo $$')} >{editor.scope}/cgroup.procs")
    elif scene == "ssh":
        guest.run(f"echo {editor.run('echo $$')} >{terminal.scope}/cgroup.procs")
    else:
        editor.enter_app_scope("editor")
        terminal.enter_app_scope("terminal", slice=GNOME_TERMINAL)
    if governed:
        terminal.enter_governed_shell()
    if scene == "an agent's tools":
        terminal.run("mkdir agent; cd agent")  # where it is never told to type
    result = slowdown(terminal, scene, editor, SETTLE_S if governed else 3)
    with capsys.disabled():
        print(f"\n{scene}, {'governor' if governed else 'nothing'}: {result}x")
    assert float(result) >= 0.99
