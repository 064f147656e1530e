"""Reading and checking the config."""
