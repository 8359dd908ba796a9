"""The types that settings are declared with.

They are strict, but they read numbers and flags as people write them, such as `1e6` for a count.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    VERSION,
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

from repertory.core import files
from repertory.core.settings import env_kwargs
from repertory.core.settings.scalars import scalar
from repertory.core.user_code import name_of

_FLAGS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
# Whether pydantic can dump a section inside another before its class has been built.
_DUMPS_UNBUILT = tuple(map(int, VERSION.split(".")[:2])) >= (2, 14)


def _number(value: Any) -> Any:
    number = scalar(value.strip()) if isinstance(value, str) else value
    return number if isinstance(number, int | float) else value


def _whole(value: Any) -> Any:
    number = _number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _flag(value: Any) -> Any:
    return _FLAGS.get(value.lower(), value) if isinstance(value, str) else value


def _text(value: Any) -> Any:
    if isinstance(value, str) and not value:  # pydantic's own check would refuse a path that is not UTF-8
        raise ValueError("should not be empty")
    return str(value) if type(value) is int else value


def is_reference(value: Any) -> bool:
    """Says whether `value` is text of the form `module:name`."""
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.<>]+", value))


def _check_reference(value: Any) -> Any:
    if not (is_reference(value) or callable(value)):
        raise ValueError("should have the form module:name")
    return value


def _arguments(value: Any) -> Any:
    return {} if value is None else env_kwargs.decode(value)


def one_or_many(value: Any) -> Any:
    """Lets a list of one name or function be written without its brackets."""
    return [value] if isinstance(value, str) or callable(value) else value


class Section(BaseModel):
    """The base of every section of a config. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, validate_default=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty(cls, value: Any) -> Any:
        """Reads a heading whose keys are all commented out as an empty section."""
        return {} if value is None else value

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Builds the class on unpickling, if pydantic could not otherwise dump it.

        A class is built when it first validates, which it never does in a process that only unpickles.
        """
        super().__setstate__(state)
        if not _DUMPS_UNBUILT:
            type(self).model_rebuild()


Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Text = Annotated[str, WithJsonSchema({"minLength": 1, "type": "string"}), BeforeValidator(_text)]
# A path, made absolute so that the resolved config works from any folder.
File = Annotated[Text, AfterValidator(lambda path: str(files.absolute(path)))]
# Keyword arguments for users' code.
Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments), PlainSerializer(env_kwargs.encode)]
# A list of names or name patterns. A single one needs no brackets.
Patterns = Annotated[list[Text], BeforeValidator(one_or_many)]
Auto = Literal["auto"]
# Users' code: `module:name`, or from Python the object itself, which is saved by its name.
Reference = Annotated[Any, AfterValidator(_check_reference), PlainSerializer(name_of)]


# The default of a section or a mapping that is left out. Pydantic validates a copy into the field's type.
UNSET: Any = {}
