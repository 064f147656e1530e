import typer

from governor.cli.common import Json, Verbose, print_json
from governor.core import text


def doctor(as_json: Json = False, verbose: Verbose = False) -> None:
    """Check this machine, and say how to fix what fails.

    \b
    Example:
      governor doctor
    """
    from governor.cli.setup import checks

    findings = []
    for finding in checks.run():
        findings.append(finding)
        if not as_json:
            remedy = f"; {finding.remedy}" if finding.remedy else ""
            how = f" ({finding.mechanism})" if verbose and finding.mechanism else ""
            line = f"{finding.verdict:4}  {finding.subject}: {finding.fact}{how}{remedy}"
            print(text.printable(line), flush=True)
    if as_json:
        print_json([finding._asdict() for finding in findings])
    raise typer.Exit(any(finding.verdict == "FAIL" for finding in findings))
