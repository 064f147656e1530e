"""Reading the GPUs, and giving them to jobs."""
