"""A leak beside an editor, with swap on, for a user with no root.

This is a benchmark, which runs only when it is named: see docs/benchmarks.md.
"""

import re
import time

import pytest
from guest import PROGRAMS, WAIT_S, until

EDITOR_MIB = 300
LEAK = f"python3 {PROGRAMS}/leak.py 4000 60"


@pytest.mark.parametrize("peer", ["nothing", "earlyoom", "systemd-oomd", "governor"])
def test_leak(guest, no_root_daemon, swap, capsys, peer):
    desktop, terminal = guest.log_in(), guest.log_in()
    if peer == "earlyoom":
        guest.run("systemctl unmask earlyoom; systemctl start earlyoom")
    elif peer == "systemd-oomd":
        guest.start_stock_oomd(terminal.uid)
    desktop.enter_app_scope("editor")
    terminal.enter_app_scope("terminal")
    if peer == "governor":
        terminal.enter_governed_shell()
    others = {
        "the terminal": int(terminal.run("echo $$")),
        "a server in it": terminal.start_editor(30),
        "the editor": desktop.start(f"python3 {PROGRAMS}/stalls.py {EDITOR_MIB}"),
    }
    desktop.run("until rm ready 2>/dev/null; do sleep 0.5; done")

    began, leak = time.monotonic(), terminal.start(LEAK)
    guest.run(f"timeout {3 * WAIT_S} tail --pid {leak} --follow /dev/null")
    seconds = time.monotonic() - began
    assert not guest.is_alive(leak)
    died = [name for name, pid in others.items() if not guest.is_alive(pid)]
    guest.run(f"touch {desktop.home}/report")
    figures = "the editor" in died or until(
        lambda: re.search(r"stall=\S+ swapped=\d+", desktop.screen()), "the editor's figures"
    )[0]  # fmt: skip
    with capsys.disabled():
        print(
            f"\n{peer}: {figures}, the leak lived {seconds:.0f} s, also died: {died or 'nothing'}"
        )


@pytest.mark.parametrize("passes", [0, 2])
@pytest.mark.parametrize("peer", ["nothing", "governor"])
def test_swapping(guest, no_root_daemon, swap, capsys, peer, passes):
    """A job that is bigger than the memory, but fits with swap, under systemd-oomd."""
    terminal = guest.log_in()
    terminal.enter_app_scope("terminal")
    guest.start_stock_oomd(terminal.uid)
    if peer == "governor":
        terminal.enter_governed_shell()
    began, swapped = time.monotonic(), guest.count("/proc/vmstat", "pswpout")
    status, _ = terminal.attempt(f"python3 {PROGRAMS}/leak.py 2000 200 {passes}", 3 * WAIT_S)
    seconds, pages = time.monotonic() - began, guest.count("/proc/vmstat", "pswpout") - swapped
    with capsys.disabled():
        print(f"\n{peer}, {passes} passes: status {status}, {seconds:.0f} s, {pages} pages to swap")
