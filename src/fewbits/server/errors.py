"""Errors in OpenAI's shape, each with its HTTP status."""

import re
import traceback

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from fewbits.errors import UserError
from fewbits.runtime.requests import BusyError, TooLongError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, kind = status, _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unsupported(field: str, reason: str = "fewbits does not support it") -> ApiError:
    return ApiError(400, f"{field} is refused: {reason}", field, "unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    """Decides whose fault an error is. A bug of ours is also printed, with its traceback."""
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _of_validation(error)
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case TooLongError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case BusyError():
            return ApiError(429, str(error), code="queue_full")
        case UserError():
            return ApiError(400, str(error))
    traceback.print_exception(error)
    return ApiError(500, f"fewbits failed on this request, with a {type(error).__name__}")


def _of_validation(error: ValidationError) -> ApiError:
    # An unknown field is the likely cause of the errors beside it, such as a missing one.
    problem = max(error.errors(), key=lambda each: each["type"] == "extra_forbidden")
    steps = (f"{step!s:.200}" for step in problem["loc"] if step != "[key]")
    field = ".".join(step for step in steps if not re.fullmatch(r"<\w+>", step))
    match problem["type"]:
        case "extra_forbidden":
            return unsupported(field)
        case "literal_error":
            return unsupported(field, f"fewbits supports only {problem['ctx']['expected']}")
        case "model_type":  # Its message names a class of ours.
            cause = "Input should be an object"
        case "string_pattern_mismatch":  # Only logit_bias has a pattern.
            cause = "Each key should be a token id"
        case _:
            cause = problem["msg"].replace(" after validation", "")
    return ApiError(400, f"{field or 'the body'}: {cause}", field or None)
