import json
import os
import shutil

import pytest

from tests.installation import CHECKOUT
from tests.machine import until
from tests.promises.leaks import GROW
from tests.workspaces.test_logins import Person

# serve NAME MIB [unix]: listens, and writes its pid and its port to the file NAME.
SERVE = """#!/usr/bin/env python
import os, signal, socket, sys, time
if sys.argv[3:]:
    server = socket.create_server(f"{sys.argv[1]}.socket", family=socket.AF_UNIX)
else:
    server = socket.create_server(("127.0.0.1", 0))
held = b"x" * (int(sys.argv[2]) << 20)
with open(f"{sys.argv[1]}.new", "w") as file:
    file.write(f"{os.getpid()} {0 if sys.argv[3:] else server.getsockname()[1]}")
os.rename(file.name, sys.argv[1])
clients = [server.accept() for _ in iter(int, 1)]
"""


class Agent:
    """The stand-in agent, in a terminal."""

    def __init__(self, terminal, line):
        self.terminal = terminal
        terminal.sendline(line)
        terminal.expect("agent is ready")

    def begin(self, command):
        self.terminal.sendline(command)

    def result(self):
        self.terminal.expect(r'(\{"status".*\})\r\n')
        return json.loads(self.terminal.match[1])

    def call(self, command):
        self.begin(command)
        return self.result()

    def leave(self):
        self.terminal.sendline("exit")


class Desk:
    """Terminals with agents in them. Given a `person`, governor is installed for that user."""

    def __init__(self, machine, person=None):
        self.machine, self.person = machine, person
        self.options = person.place if person else {}
        self.bin = machine.directory / "bin"
        agent = (CHECKOUT / "benchmarks/programs/agent.py").read_text()
        programs = {"serve": SERVE, "grow": GROW, "helper": f"#!/usr/bin/env python\n{agent}"}
        for name, source in programs.items():
            machine.script(f"bin/{name}", "").write_text(source)
        shutil.copy("/bin/sh", self.bin / "cc")
        machine.env["PATH"] = f"{self.bin}:{machine.env['PATH']}"

    def terminal(self, folder):
        (directory := self.machine.work / folder).mkdir(exist_ok=True)
        directory.chmod(0o777)
        terminal = (
            self.person.terminal("bash --norc -i") if self.person else self.machine.terminal()
        )
        terminal.sendline(f"cd '{directory}'")
        return terminal

    def agent(self, folder, *options):
        shell = f"governor shell {' '.join(options)} -- " if options or not self.person else ""
        agent = Agent(self.terminal(folder), f"{shell}helper")
        if not shell:  # in a plain terminal it is an agent only once it has been seen to read that
            until(lambda: f"helper@{folder}" in self.ps(), "the agent to be known")
        return agent

    def governor(self, *arguments, **options):
        return self.machine.governor(*arguments, **self.options, **options)

    def ps(self):
        return {each["name"]: each for each in self.machine.json("ps", **self.options)}

    def commands(self):
        return {c["id"]: c for each in self.ps().values() for c in each["commands"]}

    def served(self, path):
        """Return the pid and port of a server, once it is listed."""
        until((self.machine.work / path).exists)
        pid, port = map(int, (self.machine.work / path).read_text().split())
        until(lambda: pid in self.commands(), "the server to be listed")
        return pid, port

    def leftovers(self):
        return {pid for pid, command in self.commands().items() if command["leftover"]}

    def restart_daemon(self):
        old = self.machine.ask("status")["pid"]
        os.kill(old, 9)
        until(lambda: self.governor("status", status=None).returncode == 0, "another daemon")


@pytest.fixture
def shells(plain):
    """Each agent has a `governor shell`, and the first one starts the daemon."""
    config = plain.directory / "home/.config/governor/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("limit = 1000\n")
    plain.config = config
    return Desk(plain)


@pytest.fixture
def installed(plain, own_user):
    desk = Desk(plain, person := Person(plain, own_user, has_systemd=False))
    person.install()
    return desk


@pytest.fixture(params=["shells", "installed"])
def desk(request):
    return request.getfixturevalue(request.param)
