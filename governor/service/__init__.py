"""The daemon as a process: its start, its settings and its spool."""
