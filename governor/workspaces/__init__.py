"""Which processes are governed, and which of them should be jobs."""
