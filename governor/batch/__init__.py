"""Submitted jobs: each user's store, and the runner that offers its jobs to the daemon."""
