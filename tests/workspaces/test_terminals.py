import subprocess

from governor.workspaces import terminals


def test_a_shell_with_no_terminal_counts_as_one_with_what_has_detached_from_it(plain):
    plain.start_daemon()
    script = "setsid -f sh -c 'echo $$; exec sleep 99'; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # The inner fork leaves our own ancestors, which may have a terminal.
    starter = plain.start("setsid", "-f", "governor", "shell", "--", "sh", "-c", script, **pipes)
    orphan = int(starter.stdout.readline())
    [terminal] = [
        each for each in terminals.find_all() if orphan in [p.pid for p in each.processes]
    ]
    assert terminal.name == f"shell {terminal.key}"
    assert terminal.front.name in ("sh", "cat") and terminal.front in terminal.processes
