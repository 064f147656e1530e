from governor.cli.common import Builds, Everything, Ids, Json, User
from governor.cli.selection import carry_out, print_touched, selection


def rm(
    ids: Ids = None,
    everything: Everything = False,
    user: User = None,
    builds: Builds = None,
    as_json: Json = False,
) -> None:
    """Remove jobs: your own or, for an admin, any.

    A job that has started gets SIGTERM, and SIGKILL 5 seconds later.

    \b
    Examples:
      governor rm 4312 b7
      governor rm --all
    """
    print_touched(carry_out(selection("rm", ids, everything, user, builds)), "removed", as_json)
