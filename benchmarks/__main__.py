"""Runs the demo and every benchmark, one after another. Options go to `benchmarks.storms`."""

from benchmarks import demo, overflow, overhead, refusal, report, scale, storms, watch


def main(argv: list[str]) -> None:
    markdown = ["--markdown"] if storms.parse(argv).markdown else []
    failed = []
    # The storms come before `scale`, which leaves a load average that `classic` would feel.
    for benchmark in (demo, overhead, overflow, watch, storms, scale, refusal):
        try:
            benchmark.main(argv if benchmark is storms else markdown)
        except (report.Unavailable, report.Failed) as error:
            report.note(f"{benchmark.__name__}: not measured: {error}")
            if isinstance(error, report.Failed):
                failed.append(benchmark.__name__)
    if failed:
        raise report.Failed(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    report.launch(main)
