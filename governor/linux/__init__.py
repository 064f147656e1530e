"""Reading and changing what the kernel knows: /proc, cgroups, terminals. It knows no jobs."""
