"""Validating values that a user typed, with errors in the user's own keys."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedshift.common.errors import UserError

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], values: dict[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        reasons: dict[str, list[str]] = {}
        for problem in error.errors():
            key = str(problem["loc"][0]) if problem["loc"] else ""
            subject = f"{key}={values[key]!r}" if key in values else key or "options"
            reasons.setdefault(subject, []).append(problem["msg"].removeprefix("Value error, "))
        raise UserError("\n".join(f"Bad {key}: {', or '.join(why)}." for key, why in reasons.items())) from None
