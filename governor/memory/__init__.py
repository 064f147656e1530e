"""Keeping jobs within memory: their sizes, their turns, and who pays when it runs out."""
