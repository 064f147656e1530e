from prometheus_client.parser import text_string_to_metric_families

from governor.cli import workspaces
from governor.cli.dashboard import panels, table
from governor.cli.setup import units
from governor.report import view
from tests.conftest import need_programs
from tests.gpus.conftest import GIB
from tests.machine import until


def test_status_queue_top_and_the_metrics_show_gpus(lab, plain, monkeypatch):
    need_programs("promtool")
    lab.install(2)
    lab.change(1, compute={1: 2 * GIB})
    path = plain.directory / "governor.prom"
    plain.start_daemon(config=f'metrics_file = "{path}"')
    assert (
        "Stand-in, 2.2 GiB of 16.0 GiB used, other work"
        in plain.governor("status", "--gpus").stdout
    )
    lab.holder("--gpu-memory 4G")
    lab.waits(lab.start("--gpus 2"))
    heading, running, waiting = plain.governor("queue").stdout.splitlines()
    assert "GPU" in heading and " 1: 4.0 GiB " in running and "needs 2 GPUs, 1 free" in waiting

    monkeypatch.setenv("GOVERNOR_SPOOL", str(plain.spool))
    assert "4.0 GiB reserved, 1 job, other work" in panels.summary(plain.ask("status"), []).plain
    rows = table.rows(workspaces.fetch(), view.queue(), 0)
    assert any("GPU 1" in cell.plain for row in rows for cell in row.cells)

    def reserved():
        families = text_string_to_metric_families(path.read_text() if path.exists() else "")
        name = "governor_gpu_memory_reserved_bytes"
        return {s.labels["gpu"]: s.value for f in families for s in f.samples if s.name == name}

    until(lambda: reserved() == {"0": 0, "1": 4 * GIB})
    with path.open() as file:
        plain.run("promtool", "check", "metrics", stdin=file)


def test_the_units_let_the_daemon_open_the_devices_and_make_them():
    # Each of these closes /dev to a service, or hides other daemons' marks.
    closing = ("PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "PrivateNetwork")
    system, user = (units.unit("python", for_user) for for_user in (False, True))
    assert not [key for key in closing if f"\n{key}=" in system + user]
    assert "CAP_MKNOD" in system


def test_explain_names_the_job_that_had_the_gpu(lab, plain):
    plain.start_daemon()
    plain.start("governor", "run", "--gpus=1", "sleep", 999)
    until(lambda: plain.in_state("running"))
    job = lab.waits(lab.start("--gpus 1"))
    until(lambda: plain.jobs()[job.pid]["delay"])
    told = until(lambda: "GPU" in (said := plain.governor("explain", job.pid).stdout) and said)
    assert "sleep" in told
