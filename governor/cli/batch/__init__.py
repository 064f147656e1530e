"""The commands that are only for batch jobs."""
