"""Keeping track of jobs, so that none is lost or left frozen."""
