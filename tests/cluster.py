"""A real Slurm cluster of two nodes on loopback, with its own config, key and state."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

PATIENCE_S = 60 * float(os.environ.get("TEST_PATIENCE", "1"))
PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sinfo", "squeue", "scontrol", "scancel")
NODES = ("n1", "n2")
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
MessageTimeout=3
KillWait=1
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=2000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=2000 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
"""


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class Cluster(ExitStack):
    def __enter__(self):
        super().__enter__()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        self.directory = directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))
        )
        directory.chmod(0o755)
        self.callback(self._end_steps)
        host = socket.gethostname().partition(".")[0]
        (directory / "slurm.conf").write_text(
            CONFIG.format(directory=directory, host=host, ports=free_ports(3))
        )
        gpus = (f"NodeName=n2 Name=gpu File=/dev/{name}\n" for name in ("null", "zero"))
        (directory / "gres.conf").write_text("".join(gpus))
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(os.urandom(128))
        self.env = {"SLURM_CONF": str(directory / "slurm.conf")}
        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        self.spawn(
            "munged",
            "--foreground",
            "--force",
            *(f"--{key}={directory / name}" for key, name in files.items()),
        )
        self.until((directory / "munge.socket").exists)
        self.controller = self.spawn("slurmctld", "-D")
        for node in NODES:
            self.spawn("slurmd", "-D", "-N", node)
        self.until(lambda: self.ask("sinfo", "-hN", "-o%T").split() == ["idle"] * len(NODES))

    def _environment(self):
        return {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **self.env}

    def spawn(self, *argv):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen(argv, env=self._environment(), cwd=self.directory, **quiet)
        self.callback(self._end, process)
        return process

    def _end(self, process):
        process.kill()
        process.wait()

    def _end_steps(self):
        """A slurmstepd detaches from its slurmd, but works in the directory of the logs."""
        for process in psutil.process_iter(["cwd"]):
            if process.info["cwd"] == str(self.directory):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def ask(self, *argv):
        return subprocess.run(argv, env=self._environment(), capture_output=True, text=True).stdout

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            logs = "".join(log.read_text()[-1000:] for log in self.directory.glob("*.log"))
            assert time.monotonic() < deadline, logs
            time.sleep(0.05)

    def jobs(self):
        return self.ask("squeue", "-h", "-o%i").split()

    def drain(self):
        if jobs := self.jobs():
            self.ask("scancel", *jobs)
        self.until(lambda: not self.jobs())
