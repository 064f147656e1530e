"""Finding the jobs that a new submission is to come after."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from governor.batch.store.database import AMONG, Database
from governor.batch.store.groups import Groups
from governor.batch.store.job import Submission, Values, decode_values, readable
from governor.core import text
from governor.core.errors import Problem

MOST_PAIRS = 1_000_000  # of one submission


def _words(groups: Groups, given: Sequence[str]) -> Iterator[str]:
    """A word may list several, with commas between them."""
    for word in given:
        yield from [word] if groups.members(word) else word.replace(",", " ").split() or [word]


def _jobs(database: Database, words: Sequence[str]) -> list[int]:
    """A name leaves out its removed jobs, unless it has no others."""
    choice = Groups(database).choose(words)
    kept = f"SELECT id FROM jobs WHERE id {AMONG} AND state != 'removed'"
    return [*choice.by_id, *(database.column(kept, list(choice.by_name)) or choice.by_name)]


def shared(database: Database, wanted: Submission) -> dict[int, bool]:
    """Return the jobs that all the new ones come after, and for each whether any end will do."""
    return {
        number: any_end
        for given, any_end in ((wanted.after_any, True), (wanted.after, False))
        for number in _jobs(database, list(_words(Groups(database), given)))
    }


def pairs(database: Database, wanted: Submission) -> set[tuple[int, int]]:
    """Return the index of each new job together with each job that it alone comes after."""
    found: set[tuple[int, int]] = set()
    for word in _words(Groups(database), wanted.after_each):
        for index, earlier in enumerate(_partners(database, word, wanted.values)):
            found.update((index, number) for number in earlier)
            if len(found) > MOST_PAIRS:
                raise Problem(f"--after-each: that is over {MOST_PAIRS:,} pairs; use --after", 2)
    return found


def _partners(database: Database, word: str, new: Sequence[Values]) -> Iterator[list[int]]:
    """Yield for each new job those of a group that agree with it on the arrays that both have."""
    stored = (
        f"SELECT id, item, state = 'removed' FROM jobs WHERE id {AMONG}"
        " AND typeof(item) = 'blob' ORDER BY id"
    )
    rows = database.run(stored, Groups(database).choose([word]).numbers)
    removed = {number for number, _, is_removed in rows if is_removed}
    # The group's last job decides, since an old one may have had other arrays.
    common = sorted(decode_values(rows[-1][1] if rows else None).keys() & new[0].keys())
    if not common:
        cause = f"the jobs of {word!r} have no array with the same name as one of these"
        raise Problem(f"--after-each: {cause}; to wait for them all, use --after", 2)
    by_values: defaultdict[tuple[bytes | None, ...], list[int]] = defaultdict(list)
    for number, item, _ in rows:
        by_values[tuple(map(decode_values(item).get, common))].append(number)
    for values in new:
        if not (partners := by_values.get(tuple(map(values.get, common)))):
            missing = text.values(readable({name: values[name] for name in common}))
            raise Problem(f"--after-each: no job of {word!r} has {missing}", 2)
        yield [number for number in partners if number not in removed] or partners
