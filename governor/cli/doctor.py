import typer

from governor import text
from governor.cli.common import Json, print_json


def doctor(as_json: Json = False) -> None:
    """Check this machine, with a trial job, and say how to mend what fails."""
    from governor import checks

    findings = []
    for finding in checks.run():
        findings.append(finding)
        if not as_json:
            remedy = f"; {finding.remedy}" if finding.remedy else ""
            print(
                text.printable(f"{finding.verdict:4}  {finding.subject}: {finding.fact}{remedy}"),
                flush=True,
            )
    if as_json:
        print_json([finding._asdict() for finding in findings])
    raise typer.Exit(any(finding.verdict == "FAIL" for finding in findings))
