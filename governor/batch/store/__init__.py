"""A user's batch queue on disk."""
