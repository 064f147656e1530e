"""The daemon's sockets: the requests, their clients, and the answers."""
