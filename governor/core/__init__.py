"""What every part shares: jobs, settings and trends, with no I/O and no clock."""
