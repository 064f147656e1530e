"""What a governed shell catches as it starts. Stand-ins for programs are copies of `sh`."""

import os
import shutil
import subprocess

import psutil
import pytest

from governor.linux import proc
from governor.linux.exec_events import POLL_S
from tests.conftest import need_programs, need_root
from tests.machine import children, is_frozen, lines, until

WAIT = "until [ -e end ]; do sleep 0.02; done; :"
# A daemon keeps looking while any process starts, so this hides the rest of the machine from it.
ALONE = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


def stand_in(machine, path):
    (machine.directory / path).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy("/bin/sh", machine.directory / path)


def shell(machine, script, *options, **more):
    return machine.start("governor", "shell", *options, "sh", "-c", f"{script}; {WAIT}", **more)


def programs(machine):
    return sorted(job["program"] for job in machine.jobs().values())


@pytest.mark.parametrize("name", ["opt/x/bin/clang++-19", "ld.gold", "mold", "rustc"])
@pytest.mark.parametrize(
    "how", ["", "env -i", "setsid -f", "setsid -f sh -c 'env -i \"$@\"; :' sh"]
)
def test_a_compiler_or_linker_is_caught_wherever_it_is_and_whoever_starts_it(plain, name, how):
    plain.start_daemon(limit=0)
    shell(plain, f"{how} {stand_in(plain, name)} -c '{WAIT}'")
    [job] = until(plain.jobs).values()
    assert (job["program"], job["state"]) == (os.path.basename(name), "queued")


def test_a_server_from_an_earlier_shell_counts_for_the_next(plain):
    plain.start_daemon(limit=0)
    os.mkfifo(plain.work / "requests")
    server = f"read line < requests; {stand_in(plain, 'cc')} -c '{WAIT}'; :"
    plain.governor("shell", "setsid", "-f", "sh", "-c", server, stdout=None, stderr=None)
    shell(plain, "echo > requests")
    assert until(lambda: programs(plain)) == ["cc"]


@pytest.mark.parametrize("how", ["env", "setsid -f sh -c 'env -i \"$@\"; :' sh"])
def test_a_compiler_in_the_shell_of_another_daemon_is_left_alone(plain, how):
    plain.start_daemon(limit=0)
    elsewhere = {"GOVERNOR_SHELL": "1", "GOVERNOR_SPOOL": str(plain.directory / "other")}
    compile_ = f"{stand_in(plain, 'cc')} -c ': > began; {WAIT}'"
    plain.start("sh", "-c", f"exec {how} {compile_}", env=elsewhere)
    until((plain.work / "began").exists)
    shell(plain, f"{stand_in(plain, 'c++')} -c '{WAIT}'; :")
    assert until(lambda: programs(plain)) == ["c++"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (".venv/bin/pytest", "pytest"),
        ("python -u -m pytest", "pytest"),
        ("python -W ignore node_modules/.bin/tsc", "tsc"),
        ("node_modules/.bin/tsc", "tsc"),
    ],
)
@pytest.mark.parametrize("by", ["option", "config", "rule"])
def test_a_named_script_is_caught_though_it_is_not_on_path(plain, command, name, by):
    for path in (".venv/bin/pytest", "pytest.py", "node_modules/.bin/tsc"):
        script = plain.script(f"work/{path}", "")
        script.write_text("#!/usr/bin/env python\nimport time; time.sleep(999)")
    configs = {"config": 'wrap = "py*st, tsc"', "rule": '[[rule]]\nprogram = ["py*st", "tsc"]'}
    plain.start_daemon(limit=0, config=configs.get(by, ""))
    shell(plain, command, *(["--wrap", "py*st,tsc"] if by == "option" else []))
    assert until(lambda: programs(plain)) == [name]


def test_wrap_adds_to_the_compilers_and_makes_shims_for_what_is_on_path(plain):
    plain.start_daemon(limit=0)
    shell(
        plain,
        f"command -v uname > log; uname & {stand_in(plain, 'cc')} -c '{WAIT}'",
        "--wrap",
        "unam?",
    )
    until(lambda: programs(plain) == ["cc", "uname"])
    assert lines(plain.log)[0].startswith(plain.env["HOME"])


def test_a_compilers_own_steps_are_part_of_it_unless_a_rule_names_them(machine):
    machine.start_daemon(config='[[rule]]\nprogram = "ld"\nat_once = 1')
    cc, ld, gold = (stand_in(machine, name) for name in ("cc", "ld", "ld.gold"))
    machine.script("work/link", f"{gold} -c '{WAIT}' & sleep 0.2; {ld} -c '{WAIT}'; :")
    shell(machine, f"{cc} -c './link; :' & {cc} -c './link; :'")
    until(lambda: programs(machine) == ["cc", "cc", "ld", "ld"])
    [queued] = machine.in_state("queued")
    assert machine.jobs()[queued]["reason"] == "a rule allows 1 such jobs at once"


def test_the_real_linker_obeys_a_rule(plain):
    need_programs("cc")
    plain.start_daemon(config='[[rule]]\nprogram = ["ld", "ld.*"]\nmemory = "1M"')
    (plain.work / "a.c").write_text("int main(void) { return 0; }")
    plain.governor("shell", "sh", "-c", "cc -c a.c; for n in 1 2 3 4 5; do cc -static a.o; done")
    assert "ld" in {job["program"] for job in plain.ask("history")}


@pytest.mark.parametrize("command", [["./agent"], ["python", "agent"]])
def test_the_shells_own_command_is_not_queued_for_its_interpreter(plain, command):
    plain.start_daemon(limit=0)
    agent = "import subprocess; open('log', 'w').write('up'); subprocess.run(['python', '-c', ''])"
    plain.script("work/agent", "").write_text(f"#!/usr/bin/env python\n{agent}")
    plain.start("governor", "shell", "--wrap", "python", *command)
    [job] = until(plain.jobs).values()
    assert job["argv"][1:] == ["-c", ""] and lines(plain.log) == ["up"]


def test_a_compiler_that_is_caught_late_is_not_frozen(machine):
    machine.start_daemon(limit=1)
    machine.burner()
    compiler = stand_in(machine, "cc")
    late = f"n=0; while [ $n -lt 400000 ]; do n=$((n+1)); done; exec {compiler} -c '{WAIT}'"
    machine.config.write_text(f"watch = '{compiler.name}-{machine.directory.name}'")
    named = shutil.copy(compiler, f"{compiler}-{machine.directory.name}")
    machine.ask("reload")
    job = machine.start("sh", "-c", late.replace(str(compiler), str(named)))
    assert until(lambda: machine.state(job)) == "running"


def test_under_signals_what_a_shell_leaves_queued_is_continued_and_not_hung_up_on(plain):
    plain.freezer = "signal"
    plain.start_daemon(limit=0)
    plain.script("work/launch", f"{stand_in(plain, 'cc')} -c '{WAIT}; echo ran > log' & read line")
    terminal = plain.terminal()
    terminal.sendline("governor shell ./launch")
    [pid] = until(lambda: plain.in_state("queued"))
    until(lambda: is_frozen(pid))
    terminal.sendline("")
    terminal.expect("ready> ")
    (plain.work / "end").touch()
    assert until(lambda: lines(plain.log)) == ["ran"]


def test_inotify_goes_on_after_ldconfig_has_replaced_the_cache(plain):
    need_root()
    # In a mount namespace, with a copy of /etc/ld.so.cache's directory that is ours to change.
    etc = plain.directory / "etc"
    etc.mkdir()
    shutil.copy("/etc/ld.so.cache", etc)
    script = f"""
        mount --bind {etc} /etc
        exec governor shell -L 0 sh -c "cp /etc/ld.so.cache /etc/new; mv /etc/new /etc/ld.so.cache
            echo > log; read line; {stand_in(plain, "cc")} -c '{WAIT}'; :"
    """
    started = plain.start(*ALONE, "sh", "-c", script, stdin=subprocess.PIPE)
    until(plain.log.exists)
    assert_daemon_falls_idle(started)
    started.stdin.write(b"\n")
    started.stdin.flush()
    assert until(lambda: programs(plain)) == ["cc"]


def assert_daemon_falls_idle(started):
    [daemon] = children(started.pid, lambda each: "--for-shells" in each.cmdline, recursive=True)
    pid = daemon.pid
    numbers = {"aarch64": "22", "x86_64": "232"}  # epoll_pwait and epoll_wait
    call = numbers.get(os.uname().machine) or pytest.skip("system call numbers are not known here")

    def polls_slowly():
        with open(f"/proc/{pid}/syscall") as file:
            words = file.read().split()
        return words[0] == call and int(words[4], 16) & 0xFFFFFFFF > 2000 * POLL_S

    assert until(polls_slowly)


def test_a_static_compiler_is_caught_on_a_quiet_machine(plain):
    need_root()
    need_programs("cc")
    source = "#include <unistd.h>\nint main(void) { return pause(); }"
    subprocess.run(
        ["cc", "-static", "-xc", "-", "-o", "cc"], input=source, text=True, cwd=plain.work
    )
    script = "cp -a /etc/ld.so.cache cache; mount --bind cache /etc/ld.so.cache"  # others' execs
    inner = "governor shell -L 0 sh -c 'echo > log; read line; ./cc; :'"
    started = plain.start(*ALONE, "sh", "-c", f"{script}; exec {inner}", stdin=subprocess.PIPE)
    until(plain.log.exists)
    assert_daemon_falls_idle(started)
    started.stdin.write(b"\n")
    started.stdin.flush()
    assert until(lambda: programs(plain)) == ["cc"]


def test_the_guardians_own_shell_is_never_a_job(plain):
    plain.start("governor", "shell", "-L", 0, "--wrap", "sh,cc", "/bin/sleep", "999")
    until(lambda: plain.governor("status", status=None).returncode == 0)
    *_, understudy = plain.daemon_and_helpers()
    plain.start("governor", "shell", "env", stand_in(plain, "cc"), "-c", WAIT)
    until(lambda: "cc" in programs(plain))
    assert understudy.pid not in plain.jobs()


def test_a_batch_jobs_compiler_is_governed_though_its_runner_was_killed(plain):
    plain.start_daemon()
    os.mkfifo(plain.work / "go")
    script = f"read line < go; {stand_in(plain, 'cc')} -c '{WAIT}'; :"
    plain.governor("submit", "sh", "-c", script)
    [job] = until(lambda: plain.in_state("running"))
    supervisor = psutil.Process(job).parent()
    runner = supervisor.parent()
    assert "runner" in runner.cmdline()
    runner.kill()
    until(lambda: supervisor.ppid() != runner.pid)
    (plain.work / "go").write_text("\n")
    assert until(lambda: "cc" in programs(plain))


def test_a_line_of_a_batch_file_is_its_first_compiler_and_the_others_are_jobs(plain):
    plain.start_daemon()
    compile_ = f"{stand_in(plain, 'cc')} -c '{WAIT}'"
    (plain.work / "lines").write_text(f"{compile_} & {compile_} & {compile_}; wait\n")
    plain.governor("submit", "--file", "lines")
    until(lambda: len([job for job in plain.jobs().values() if not job["batch"]]) == 2)
    [line] = [pid for pid, job in plain.jobs().items() if job["batch"]]
    assert proc.children(line)[0] not in plain.jobs()
