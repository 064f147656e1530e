import ast
from collections import defaultdict
from pathlib import Path

import governor
from governor.core.job import Job, Passing


def test_each_field_of_a_job_has_one_owner():
    owners = defaultdict(set)
    for path in Path(governor.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and ast.unparse(node.value).endswith("job"):
                # `tickets` is the registry of the jobs that have no process.
                owners[node.attr].add(path.stem.replace("tickets", "registry"))
    assert owners.keys() <= {*Job.__struct_fields__, *Passing.__annotations__}
    assert owners["pinned"] - {"intake"} == {"registry"}
    # Intake fills in a job before the registry has it.
    assert all(len(modules - {"intake"}) <= 1 for modules in owners.values()), owners
