class Problem(Exception):
    """Something for the user to put right. Each line names a cause, then the remedy."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
