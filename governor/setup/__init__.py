"""`governor install` and `uninstall`."""
