from governor.jobs.guardian_link import GuardianLink
from governor.jobs.spool import Spool
from governor.shim import rescue


async def test_a_guardian_takes_calls_from_its_first_moment_to_its_last(tmp_path):
    """A caller who found none would let a dead daemon's jobs go, with no grace."""
    spool = Spool(tmp_path / "spool")
    spool.create()
    link = GuardianLink(spool, grace=30.0, for_shells=True)
    try:
        assert rescue.call_guardian(bytes(spool.path))
    finally:
        link.dismiss()
    assert not rescue.call_guardian(bytes(spool.path))
