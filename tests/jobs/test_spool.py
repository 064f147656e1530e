"""Job records: what is written reads back, and nothing else raises a surprise."""

import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor.core.job import Job, Origin, Slot, State, Terms
from governor.jobs.spool import BadRecord, decode_record, encode_record

pids = st.integers(1, 2**22)
times = st.floats(0, 1e9)
jobs = st.builds(
    Job,
    pid=pids,
    start=st.integers(0, 2**50),
    uid=st.integers(0, 2**32),
    argv=st.lists(st.text(), min_size=1),
    build=pids,
    seniority=st.tuples(pids, pids),
    since=times,
    state=st.sampled_from(State),
    cgroup=st.none() | st.text(),
    stopped_by_us=st.lists(st.tuples(pids, pids)),
    spent=st.dictionaries(st.sampled_from(State), times),
    terms=st.builds(Terms, nice=st.integers(0, 19)),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@given(jobs)
def test_a_record_reads_back(job):
    read, boot = decode_record(encode_record(job, "boot"))
    assert (msgspec.structs.asdict(read), boot) == (msgspec.structs.asdict(job), "boot")


@given(jobs, st.data())
def test_a_record_cut_short_is_refused(job, data):
    content = encode_record(job, "boot")
    with pytest.raises(BadRecord):
        decode_record(content[: data.draw(st.integers(0, len(content) - 1))])


@given(jobs, st.sampled_from(Job.__struct_encode_fields__), anything)
def test_a_record_with_any_value_in_any_field_is_sound_or_refused(job, field, value):
    record = json.loads(encode_record(job, "boot"))
    record["job"][field] = value
    with suppress(BadRecord):
        read, _ = decode_record(json.dumps(record).encode())
        assert read.pid > 0 and all(pid > 0 for pid, _ in read.stopped_by_us)
        assert read.program is not None and len(read.order) == 4


@given(st.binary())
def test_garbage_is_no_record(content):
    with pytest.raises(BadRecord):
        decode_record(content)


def test_a_version_1_record_opens_whole():
    stored = {
        "pid": 7, "start": 100, "uid": 1000, "argv": ["/usr/bin/cc", "a.c"], "build": 5,
        "seniority": [90, 6], "since": 1.5, "state": "held", "folder": "/src", "outer": 6,
        "shell": "4", "pools": ["/sys/fs/cgroup/a"], "cgroup": "/sys/fs/cgroup/a/governor-0-7-100",
        "terms": {"exempt": True, "weight": 2.0, "nice": 10, "max_time": 9.0,
                  "memory": 8, "at_once": 2, "at_once_rule": 1, "overflow_after": 5.0},
        "stopped_by_us": [[7, 100]], "preemptible": False, "shim_image": 3, "has_timeout": True,
        "place": 0, "pinned": True, "removed": True, "suspended": True, "spent": {"queued": 2.0},
        "cpu": 0.5, "peak_memory": 4096, "slurm_id": 12, "stays_local": "why",
    }  # fmt: skip
    job, _ = decode_record(json.dumps({"version": 1, "boot": "b", "job": stored}).encode())
    slot = {"terminal": 5, "rank": [90, 6, 100, 7], "position": stored.pop("place")}
    for read_again in ("preemptible", "suspended", "stays_local"):  # from the job's processes
        del stored[read_again]
    assert json.loads(msgspec.json.encode(job)) == stored | {"slot": slot}


@pytest.mark.parametrize(
    ("stored", "origin", "shell", "batch", "slot"),
    [
        ({"first_image": 9, "shell": "77"}, Origin.SHIM, "77", None, Slot(3, (2, 1, 2, 1))),
        ({"session": 8, "place": 0}, Origin.CAUGHT, "", None, Slot(8, (2, 1, 2, 1), 0)),
        ({"heavy": True, "shell": "login"}, Origin.HEAVY, "login", None, Slot(3, (2, 1, 2, 1))),
        ({"shell": "b4.1f", "session": -1}, Origin.BATCH, "", "b4.1f", Slot(-1, (2, 1, 2, 1))),
        (
            {"shim_image": 9, "slot": {"terminal": 6, "rank": [5, 5, 5, 5]}, "place": 2},
            Origin.SHIM,
            "",
            None,
            Slot(6, (5, 5, 5, 5), 2),
        ),
    ],
)
def test_a_record_of_version_1_keeps_its_kind_and_its_turn(stored, origin, shell, batch, slot):
    fields = {"pid": 1, "start": 2, "uid": 0, "argv": ["a"], "build": 3, "seniority": [2, 1]}
    record = {"version": 1, "boot": "boot", "job": {**fields, "since": 0, **stored}}
    job, _ = decode_record(json.dumps(record).encode())
    assert (job.origin, job.shell, job.batch, job.slot) == (origin, shell, batch, slot)
