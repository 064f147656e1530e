from governor.cli.common import Builds, Everything, Ids, Json, User, print_count
from governor.cli.selection import carry_out, selection


def rm(
    ids: Ids = None,
    everything: Everything = False,
    user: User = None,
    builds: Builds = None,
    as_json: Json = False,
) -> None:
    """Remove jobs: your own, or any for an admin. A started job gets SIGTERM, and later SIGKILL."""
    print_count(carry_out(selection("rm", ids, everything, user, builds)), "removed", as_json)
