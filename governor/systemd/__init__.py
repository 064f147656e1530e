"""The job tree, and all else that we ask of systemd."""
