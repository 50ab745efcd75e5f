"""The error for a request that cannot be honoured."""


class Refusal(ValueError):
    """The server answers it with a 400 that names the field."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
