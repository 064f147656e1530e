"""go_builds.py BUILDS PACKAGES ROWS: runs that many `go build -p PACKAGES` at once.

Each package is a generated table, whose compile needs memory in proportion to its rows.
"""

import os
import subprocess
import sys
from pathlib import Path

builds, packages, rows = (int(word) for word in sys.argv[1:])
table = "".join(f'\t{{"row {n}", {n}, []int{{{n}, 1, 2}}}},\n' for n in range(rows))
environment = os.environ | {"GOCACHE": str(Path("cache").resolve()), "GOPROXY": "off"}
for build in range(builds):
    for package in range(packages):
        source = Path(f"build{build}/package{package}/table.go")
        source.parent.mkdir(parents=True)
        row = "type Row struct {\n\tName string\n\tKey int\n\tMore []int\n}"
        source.write_text(f"package table\n{row}\nvar Table = []Row{{\n{table}}}\n")
    Path(f"build{build}/go.mod").write_text(f"module build{build}\n\ngo 1.19\n")
command = ["go", "build", "-p", str(packages), "./..."]
running = [subprocess.Popen(command, cwd=f"build{n}", env=environment) for n in range(builds)]
sys.exit(max(abs(each.wait()) for each in running))
