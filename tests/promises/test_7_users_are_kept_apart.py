import grp
import os
import random
import shutil
import socket
import subprocess
from contextlib import closing

import pytest

from governor.api import api
from governor.jobs import job_cgroups
from tests.conftest import need_cgroups
from tests.machine import BURN, is_frozen, lines, makes_progress, until

# Speaks the shim's protocol, and then spins. `prepare` may set up a cgroup first.
CLIENT = """
import os, socket, sys
from governor.shim import cgroup, files
from governor.linux import proc
from governor.shim import protocol
spool = os.environ["GOVERNOR_SPOOL"].encode()
me = proc.find(os.getpid())
here = cgroup.directory_of(me.pid, cgroup.mount())
{prepare}
connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
connection.connect(spool + b"/msgsock")
argv = [word.encode() for word in sys.argv[1:]]
connection.send(protocol.Request(argv, b"1", False, False).encode())
connection.recv(99)
connection.close()
while True: pass
"""


def test_nobody_else_controls_a_job(machine, users):
    owner, other, _ = users
    machine.start_daemon(limit=0)
    job = machine.submit("true", uid=owner)
    for command in (["freeze", job.pid], ["thaw", job.pid], ["move", job.pid, 1]):
        assert "not yours" in machine.refusal("ctl", *command, uid=other)
    assert "only an admin" in machine.refusal("ctl", "thaw", job.pid, uid=owner)
    for command in (["set", "-L", 9], ["stop"], ["reload"]):
        for uid in (owner, other):
            assert "only an admin" in machine.refusal("ctl", *command, uid=uid)
    for selection in ([job.pid], ["--user", owner], ["--build", job.pid]):
        assert "not yours" in machine.refusal("rm", *selection, uid=other)
    assert machine.json("rm", "--all", uid=other) == {"jobs": 0}
    assert machine.state(job) == "queued"
    machine.governor("rm", job.pid, uid=owner)
    assert machine.finish(job) == [125]


def test_the_admin_group_may_do_everything(plain, users):
    group = grp.getgrnam("daemon")
    plain.start_daemon(limit=0, config=f'admin_group = "{group.gr_name}"')
    job = plain.submit("true", "secret", uid=users[0])
    as_admin = {"uid": users[1], "groups": [group.gr_gid]}
    assert "secret" in plain.json("queue", **as_admin)[0]["argv"]
    plain.governor("ctl", "thaw", job.pid, **as_admin)
    assert plain.finish(job) == [0]


def test_nobody_else_sees_a_jobs_arguments(machine, users):
    owner, other, _ = users
    machine.start_daemon(limit=0)
    machine.submit("true", "s3cret", uid=owner)
    until(lambda: (machine.spool / "list").read_text())
    assert "s3cret" in machine.json("queue", uid=owner)[0]["argv"]
    [seen] = machine.json("queue", uid=other)
    assert (seen["argv"], seen["folder"], seen["uid"]) == (["sh"], None, owner)
    assert machine.run("grep", "-rls", "s3cret", machine.spool).stdout
    assert not machine.run("grep", "-rls", "s3cret", machine.spool, uid=other, status=None).stdout


def test_root_moves_a_users_job_to_a_cgroup_below_the_one_it_was_in(plain, users):
    need_cgroups()
    plain.start_daemon()
    session = plain.cgroup / "session"
    session.mkdir()
    bystander = plain.start("sh", "-c", BURN, uid=users[0], cgroups=[session])
    job = plain.burner(uid=users[0], cgroups=[session])
    plain.ask("freeze", job)
    assert os.path.dirname(plain.jobs()[job.pid]["cgroup"]) == str(session)
    assert is_frozen(job.pid)
    assert makes_progress(bystander.pid)


def test_a_forged_cgroup_or_message_freezes_nobody_else(plain, users):
    need_cgroups()
    plain.start_daemon(limit=0)
    delegated = plain.cgroup / "delegated"
    delegated.mkdir()
    for path in (delegated, delegated / "cgroup.procs"):
        os.chown(path, users[0], users[0])
    bystander = plain.start("sh", "-c", BURN, uid=users[1], cgroups=[delegated])
    prepare = (
        "import os; from governor.linux import proc; me = proc.find(os.getpid()); "
        f"own = f'{delegated}/{job_cgroups.prefix(plain.spool)}{{me.pid}}-{{me.start}}'; "
        "os.mkdir(own); "
        f"[files.write(own + '/cgroup.procs', pid) for pid in (b'0', b'{bystander.pid}')]"
    )
    claims = ["cc", bystander.pid, delegated]
    forger = plain.start(
        "python", "-c", CLIENT.format(prepare=prepare), *claims, uid=users[0], cgroups=[delegated]
    )
    [job] = until(plain.jobs).values()
    assert (job["pid"], job["uid"], job["cgroup"]) == (forger.pid, users[0], None)
    plain.ask("freeze", forger)
    assert makes_progress(bystander.pid)
    plain.ask("rm", forger)
    assert makes_progress(bystander.pid)


def test_a_client_that_joined_no_cgroup_does_not_get_its_session_frozen(plain):
    plain.start_daemon(limit=0)
    bystander = plain.start("sh", "-c", BURN)
    client = plain.start("python", "-c", CLIENT.format(prepare=""), "cc")
    until(lambda: plain.state(client))
    plain.ask("freeze", client)
    assert makes_progress(bystander.pid)


def test_rm_does_not_reach_a_process_of_the_job_that_is_roots(machine, users):
    machine.start_daemon()
    as_root = machine.directory / "as-root"
    subprocess.run(["install", "-m", "4755", "/usr/bin/setpriv", as_root], check=True)
    job = machine.submit(f"{as_root} --reuid 0 sh -c 'echo $$ > log; {BURN}' & wait", uid=users[0])
    privileged = int(until(lambda: lines(machine.log))[0])
    machine.governor("rm", job.pid, uid=users[0])
    assert makes_progress(privileged)


@pytest.mark.parametrize(
    ("flaw", "cause"), [("owner", "belongs to another user"), ("mode", "other users can write")]
)
def test_a_spool_that_others_control_is_refused_by_daemon_and_shim(plain, users, flaw, cause):
    plain.start_daemon(limit=0)
    if flaw == "owner":
        os.chown(plain.spool, users[0], -1)
    else:
        plain.spool.chmod(0o777)
    assert cause in plain.refusal("daemon")
    assert cause in plain.refusal("shell", "--", "true", status=0)
    result = plain.governor("run", "echo", "ran", env={"LOAD": "verbose"})
    assert result.stdout == "ran\n"
    assert cause in result.stderr


def test_arguments_stay_text_in_tables_and_logs(plain):
    plain.start_daemon("--dry-run", limit=0)
    program = plain.script("[red]a\x1b[2J\nb", "sleep 1000")
    plain.start("governor", "run", program, "[/bold]\x07", ":smile:")
    until(lambda: plain.jobs() and (plain.spool / "list").read_text())
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "queue")
    for shown in (terminal.read(), plain.governor("queue").stdout):
        assert r"[red]a\x1b[2J\nb" in shown and r"[/bold]\x07" in shown and ":smile:" in shown
        assert "\x1b[2J" not in shown and "\x07" not in shown
    for logged in (plain.errors(), (plain.spool / "list").read_text()):
        assert r"[red]a\x1b[2J\nb" in logged and logged.count("\n") == 1


def test_garbage_half_messages_and_idle_connections_delay_nobody(plain):
    plain.start_daemon()
    chance = random.Random(1)
    connections = []
    for name, kind in (("msgsock", socket.SOCK_SEQPACKET), ("cntrlsock", socket.SOCK_STREAM)):
        messages = [
            None,
            b"",
            b"1\0",
            b'{"operation": "rm',
            b"[" * 50_000 + b"\n",
            b'{"operation":"move"}\n',
        ]
        for message in messages * 30 + [chance.randbytes(200) + b"\n" for _ in range(50)]:
            connection = socket.socket(socket.AF_UNIX, kind)
            connection.connect(str(plain.spool / name))
            if message is not None:
                connection.send(message)
            connections.append(connection)
    assert plain.governor("run", "--timeout", 20, "echo", "ran").stdout == "ran\n"
    assert until(lambda: plain.ask("history"))
    assert plain.json("queue") == []
    assert plain.errors() == ""
    for connection in connections:
        connection.close()


FLOOD = """
import collections, os, socket
kept = collections.deque(maxlen=500)
open("flooding", "w")
while True:
    for name, kind, message in (
        ("msgsock", socket.SOCK_SEQPACKET, b""),
        ("msgsock", socket.SOCK_SEQPACKET, b"1\\0\\0\\0\\0cc"),
        ("cntrlsock", socket.SOCK_STREAM, b'{"operation":"queue"}\\n'),
    ):
        kept.append(connection := socket.socket(socket.AF_UNIX, kind))
        connection.connect(os.environ["GOVERNOR_SPOOL"] + "/" + name)
        try:
            message and connection.send(message)
        except OSError:
            pass
"""


def test_one_users_flood_does_not_shut_another_out(plain, users):
    plain.start_daemon(config="nice = 19")
    flood = plain.start("python", "-c", FLOOD, uid=users[0])
    until((plain.work / "flooding").exists)
    for _ in range(5):
        assert plain.governor("run", "--timeout", 20, "nice", uid=users[1]).stdout == "19\n"
        assert plain.json("ctl", "status", uid=users[1])["pid"] == plain.daemon.pid
    assert flood.poll() is None


def test_a_client_cannot_make_the_daemon_keep_much(plain):
    plain.start_daemon(limit=0)
    plain.start("python", "-c", CLIENT.format(prepare="sys.argv[1:] = ['x' * 5000] + [''] * 5000"))
    [job] = until(plain.jobs).values()
    assert len(job["program"]) == 300 and len(job["argv"]) == 1001
    with closing(api.Client([plain.spool])) as client:
        assert client.ask(api.Request("shell", names=["x"] * 1000)).problems


@pytest.mark.parametrize("command", ["run true", "shell --wrap true true"])
def test_in_a_user_namespace_roots_daemon_governs(plain, users, command):
    plain.start_daemon(limit=0)
    home = {"HOME": str(plain.work)}
    job = plain.start("unshare", "-Ur", "governor", *command.split(), uid=users[0], env=home)
    [listed] = until(plain.jobs).values()
    assert listed["uid"] == users[0]
    plain.ask("thaw", listed["id"])
    assert plain.finish(job) == [0]


def test_a_caught_jobs_process_that_is_roots_keeps_its_priority(plain, users):
    as_root = plain.directory / "as-root"
    subprocess.run(["install", "-m", "4755", "/usr/bin/setpriv", as_root], check=True)
    tool = shutil.copy("/bin/sh", plain.directory / f"tool{os.getpid()}")
    script = f"{as_root} --reuid 0 sh -c 'echo $$ > log; sleep 999' & wait"
    job = plain.start(tool, "-c", script, uid=users[0])
    privileged = int(until(lambda: lines(plain.log))[0])
    before = os.getpriority(os.PRIO_PROCESS, privileged)
    name = os.path.basename(tool)
    plain.start_daemon(config=f'watch = "{name}"\n[[rule]]\nprogram = "{name}"\nnice = 19')
    until(lambda: os.getpriority(os.PRIO_PROCESS, job.pid) == 19 and plain.state(job))
    assert os.getpriority(os.PRIO_PROCESS, privileged) == before


def test_a_name_that_the_locale_lacks_is_escaped(plain):
    plain.start_daemon(limit=0)
    plain.submit("true", "na\u00efve \u4e16")
    ascii_only = {"LANG": "C", "LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
    result = plain.run("python", "-m", "governor", "queue", env=ascii_only)
    assert "na\\xefve \\u4e16" in result.stdout
