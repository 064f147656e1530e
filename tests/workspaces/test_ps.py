"""`governor ps`, and `explain` for any process."""

import re
import shutil

import pytest

from governor.workspaces import naming
from tests.conftest import need_programs
from tests.machine import BURN, until
from tests.workspaces.conftest import Agent


def test_a_workspace_has_all_that_its_agent_has_started(desk):
    api, web = desk.agent("api"), desk.agent("web")
    api.call("serve one 100 &")
    web.begin("serve two 50; :")
    (one, port), (two, _) = desk.served("api/one"), desk.served("web/two")
    listed = desk.ps()
    own = {each["id"]: each for each in listed["helper@api"]["commands"]}
    assert (own[one]["ports"], own[one]["agent"], own[one]["leftover"]) == ([port], "helper", False)
    assert two in [each["id"] for each in listed["helper@web"]["commands"]]
    until(lambda: 100 * 2**20 < desk.ps()["helper@api"]["memory"] < 160 * 2**20)
    shown = desk.governor("ps").stdout
    assert re.search(rf"(?m)^  {one} +1\d\d MiB .* {port} .* serve one 100$", shown)
    assert re.search(r"(?m)left alone +helper$", shown) and "bash" not in shown


def test_a_build_is_one_command_with_its_jobs(shells):
    need_programs("make")
    agent = shells.agent("api", "-L 0")
    (shells.machine.work / "api/Makefile").write_text(
        "all: a b c\na b c:\n\tcc -c 'sleep 99; :'; :"
    )
    agent.begin("make -j3; :")
    until(lambda: len(shells.machine.in_state("queued")) == 3)
    [build] = [each for each in shells.commands().values() if each["jobs"]]
    assert (build["program"], build["treatment"]) == ("make", "3 queued")
    said = shells.governor("explain", build["jobs"][0]).stdout
    assert "is part of the command `make -j3`" in said and "the limit is 0" in said


def test_it_shows_what_works_and_what_idles(shells):
    shells.agent("api").call(f"sleep 999 & cp /bin/sh burn; ./burn -c '{BURN}' &")
    by_name = lambda: {each["program"]: each for each in shells.commands().values()}  # noqa: E731
    until(lambda: (c := by_name()).keys() >= {"sleep", "burn"} and c["sleep"]["idle"] > 1)
    until(lambda: (c := by_name())["burn"]["load"] > 0.1 and c["burn"]["idle"] < 1)
    assert by_name()["sleep"]["load"] == 0


def test_an_agent_on_node_has_its_own_name(shells):
    node = shutil.which("node") or shutil.copy("/bin/sh", shells.bin / "node")
    script = shells.machine.script("node_modules/@vendor/claude-code/cli.js", "")
    is_real = not str(node).startswith(str(shells.bin))
    script.write_text("setTimeout(() => {}, 1e6)" if is_real else "read line")
    shells.terminal("api").sendline(f"governor shell -- {node} {script}")
    until(lambda: shells.governor("status", status=None).returncode == 0)
    until(lambda: "claude-code@api" in shells.ps())


@pytest.mark.parametrize(
    ("path", "title"),
    [
        ("/usr/lib/node_modules/@google/gemini-cli/dist/index.js", "gemini-cli"),
        ("/p/node_modules/a/node_modules/vite/bin/vite.js", "vite"),
        ("/p/node_modules/.bin/tsc", "tsc"),
        ("/p/node_modules/@esbuild/linux-x64/bin/esbuild", "esbuild"),
        ("/venv/aider/__main__.py", "aider"),
        ("server.js", "server.js"),
    ],
)
def test_a_packages_script_is_called_after_the_package(path, title):
    assert naming.title([path.encode()]) == title


def test_explain_says_of_any_process_why_it_is_governed_or_not(shells):
    agent = shells.agent("api", "--name shop")
    agent.call("serve one 1 & LOAD=off serve two 1 &")
    outsider = shells.machine.start("sleep", "99")
    said = lambda pid: shells.governor("explain", pid).stdout  # noqa: E731
    assert re.search(r"workspace shop, .* by helper.* a server", said(shells.served("api/one")[0]))
    assert "left alone: it has LOAD=off" in said(shells.served("api/two")[0])
    assert "not started from a governed terminal" in said(outsider.pid)
    assert "part of governor" in said(shells.machine.ask("status")["guardian"])
    assert "knows of no job" in shells.machine.refusal("explain", 2**22 + 1)


def test_a_tools_own_terminal_is_part_of_its_agents_workspace(installed):
    agent = installed.agent("api")
    agent.begin("""python -c 'import pty; pty.spawn(["sh", "-c", "serve one 1; :"])'""")
    pid, _ = installed.served("api/one")
    assert pid in [each["id"] for each in installed.ps()["helper@api"]["commands"]]


def test_names_stay_text_and_others_see_only_programs(shells, users):
    machine = shells.machine
    machine.start_daemon()
    Agent(machine.terminal(), "mkdir s3cret; cd s3cret; governor shell -- helper").call(
        "serve $'s3cret\\e[2J' 1 &"
    )
    pid, _ = shells.served("s3cret/s3cret\x1b[2J")
    assert r"s3cret\x1b[2J" in machine.governor("ps").stdout
    theirs = {"uid": users[0]}
    shown = machine.governor("ps", "--json", **theirs).stdout
    assert str(pid) in shown and "s3cret" not in shown
    assert "another user's" in machine.refusal("explain", pid, **theirs)
    id_ = shells.ps()["helper@s3cret"]["id"]
    for words in (("protect", pid), ("ctl", "freeze", "-w", id_), ("rm", "-w", id_)):
        assert "is not yours" in machine.refusal(*words, **theirs)
    assert "is not yours" in machine.refusal("ctl", "set", "-w", id_, "--weight", 2, **theirs)


def test_an_owner_cannot_undo_an_admins_budget_or_hold(plain, users):
    plain.start_daemon()
    plain.start("governor", "shell", "--name", "api", "sleep", "999", uid=users[0])
    until(lambda: [each for each in plain.json("ps") if each["name"] == "api"])
    plain.governor("ctl", "set", "-w", "api", "--max-cpus", 1)
    plain.governor("ctl", "freeze", "-w", "api")
    assert (
        plain.json("ctl", "set", "-w", "api", "--max-cpus", "none", uid=users[0])["max_cpus"] == 1
    )
    assert "an admin holds" in plain.refusal("ctl", "thaw", "-w", "api", uid=users[0])


def test_a_name_that_fits_several_workspaces_is_refused(shells):
    shells.agent("api"), shells.agent("api")
    until(lambda: sum(w["name"] == "helper@api" for w in shells.machine.json("ps")) == 2)
    assert "names several workspaces" in shells.machine.refusal("rm", "--workspace", "api")
    assert "there is no workspace" in shells.machine.refusal("rm", "--workspace", "")
