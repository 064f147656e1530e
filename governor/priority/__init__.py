"""Making jobs give way to other work."""
