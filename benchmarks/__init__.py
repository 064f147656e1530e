"""The demo and the benchmarks. Run `python -m benchmarks` for all, or any one of them by name."""
