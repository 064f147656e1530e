"""Reading and changing what the kernel knows: /proc, cgroups and events."""
