"""The error for a request that cannot be honoured."""


class Refusal(ValueError):
    """The server answers with `status` and names the field. `code` is OpenAI's name for the cause, if it has one."""

    def __init__(self, field: str, reason: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(f"{field}: {reason}")
        self.field, self.code, self.status = field, code, status


def describe(error: Exception) -> dict[str, str | None]:
    """In the form that OpenAI's clients read."""
    if isinstance(error, Refusal):
        return {"message": str(error), "type": "invalid_request_error", "param": error.field, "code": error.code}
    return {"message": str(error), "type": "server_error", "param": None, "code": None}
