"""The commands, a file each. They import what is slow only when they need it."""
