"""A load governor for Linux. Every shim imports this file, so it stays empty."""
