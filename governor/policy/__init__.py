"""Which jobs run: measurements in, actions out. No I/O and no clock."""
