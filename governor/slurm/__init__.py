"""Sending waiting jobs to a Slurm cluster. The shim's part is in `shim/srun.py`."""
