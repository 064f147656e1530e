"""Jobs, settings and policies, with no I/O and no clock."""
