from prometheus_client.parser import text_string_to_metric_families

from governor.linux import users
from tests.conftest import need_programs
from tests.machine import until


def test_metrics_follow_the_jobs_pass_promtool_and_go_with_the_daemon(plain):
    need_programs("promtool")
    path = plain.directory / "governor.prom"
    plain.start_daemon(limit=0, config=f'metrics_file = "{path}"')
    first, _ = plain.marker(1), plain.marker(2)
    plain.ask("thaw", first)

    def samples():
        families = text_string_to_metric_families(path.read_text() if path.exists() else "")
        return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}

    user = users.name(plain.ask("status")["uid"])
    ended = ("governor_jobs_ended_total", *sorted([user, "finished"]))
    until(lambda: samples().get(ended) == 1)
    assert samples()["governor_jobs", "queued"] == 1
    assert samples()[("governor_load_limit",)] == 0
    with path.open() as file:
        plain.run("promtool", "check", "metrics", stdin=file)
    plain.ask("stop")
    assert not path.exists()


def test_a_metrics_file_that_cannot_be_written_is_logged(plain):
    plain.start_daemon(config='metrics_file = "/nonesuch/governor.prom"')
    until(lambda: "check `metrics_file`" in plain.errors())
    assert plain.finish(plain.marker("x")) == [0]
