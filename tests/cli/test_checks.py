import re

from tests.machine import until


def findings(machine, status=0, **options):
    return {f["subject"]: f for f in machine.json("doctor", status=status, **options)}


def test_doctor_passes_a_sound_machine_and_leaves_nothing_behind(plain):
    plain.wrap("true")
    plain.start_daemon()
    found = findings(plain)
    assert {found[subject]["verdict"] for subject in ("daemon", "spool", "PATH", "trial job")} == {
        "ok"
    }
    assert "catching" in found
    assert all(finding["remedy"] for finding in found.values() if finding["verdict"] != "ok")
    plain.ask("stop")
    plain.finish(plain.daemon)
    until(lambda: not plain.survivors(), "the guardian's understudy to die of its SIGKILL")
    assert plain.is_clean()


def test_doctor_gives_a_remedy_for_each_failure(plain):
    plain.wrap("true")
    plain.spool.mkdir()
    plain.spool.chmod(0o777)
    config = plain.directory / "home/.config/governor/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("limt = 1")
    found = findings(plain, status=1, env={"PATH": f"/usr/bin:{plain.env['PATH']}"})
    assert found["PATH"]["remedy"] == f"put {plain.shims} first on PATH"
    assert "chmod" in found["spool"]["remedy"]
    assert "limit" in found["config"]["remedy"]


def test_doctor_tells_a_plain_user_what_they_lack(plain, users):
    found = findings(plain, uid=users[0], env={"GOVERNOR_SPOOL": str(plain.work / "spool")})
    assert "signal freezer" in found["trial job"]["mechanism"]
    assert found["pausing"]["verdict"] == found["catching"]["verdict"] == "note"


def test_the_mechanisms_are_named_only_on_request(plain):
    plain.start_daemon(config='watch = ["no-such-program"]')
    for command in ("status", "doctor"):
        brief, full = (plain.governor(command, *flags).stdout for flags in ([], ["--verbose"]))
        mechanisms = r"freezer|inotify|connector|netlink|autogroup|PSI|adaptive"
        assert "caught" in brief and not re.search(mechanisms, brief)
        assert re.search(mechanisms, full)


def test_queue_and_status_import_nothing_slow(plain):
    plain.start_daemon()
    for command in (["queue"], ["ctl", "status"]):
        report = plain.run("python", "-X", "importtime", "-m", "governor", *command).stderr
        imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
        assert "typer" in imported
        assert not imported & {"textual", "pydantic", "pyroute2", "psutil", "asyncio"}
