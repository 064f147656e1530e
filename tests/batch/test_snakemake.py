"""The manual's recipe, with snakemake itself."""

import re
import shutil
import signal

import pytest

from tests.batch.conftest import GATE
from tests.conftest import need
from tests.installation import CHECKOUT
from tests.machine import lines, until

PAGE = (CHECKOUT / "docs/recipes.md").read_text().partition("## snakemake")[2]
RECIPE = re.search(r"(?s)```sh\n(.*?)```", PAGE)[1].replace("\nsnakemake ", "\nexec snakemake ")
WORKFLOW = """
rule join:
    input: "a.part", "b.part"
    output: "log"
    shell: "cat {input} > log"
rule part:
    output: "{sample}.part"
    threads: 2
    shell: "%s; echo {wildcards.sample}:$GOVERNOR_CPUS > {output}"
"""


def checking_every(seconds):
    return f"{RECIPE.rstrip()} --seconds-between-status-checks {seconds}"


@pytest.fixture
def workflow(plain):
    need(shutil.which("snakemake"), "snakemake is not installed")
    plain.add_to_path("snakemake")
    plain.start_daemon()
    return lambda first: (plain.work / "Snakefile").write_text(WORKFLOW % first)


def test_a_workflows_jobs_are_batch_jobs(plain, queue, workflow):
    workflow(":")
    plain.run("bash", "-ec", checking_every(1), patience=4)
    assert lines(plain.log) == ["a:2", "b:2"]
    assert [job["name"] for job in queue.ended().values()] == ["part", "part", "join"]


def test_a_job_that_is_killed_fails_the_workflow(plain, queue, workflow):
    workflow("echo oops; kill -9 0")
    plain.run("bash", "-ec", checking_every(1), patience=4, status=1)
    assert "oops" in queue("log", "--failed")


def test_an_interrupted_workflow_removes_its_jobs(plain, queue, workflow):
    workflow(f"echo began >> began; {GATE}")
    snakemake = plain.start("bash", "-ec", checking_every(600))  # in a check, it cancels nothing
    until(lambda: len(lines(plain.work / "began")) == 2)
    snakemake.send_signal(signal.SIGINT)
    until(lambda: queue.outcomes().items() >= {("b1", "removed"), ("b2", "removed")})
