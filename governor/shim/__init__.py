"""What the shim needs. Built-in modules only, to keep its start-up short."""
