"""`governor top`."""
