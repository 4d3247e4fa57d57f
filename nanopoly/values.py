"""Turning the value of a setting, from a config file or a flag, into plain data of its type."""

import ast
import json
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, Literal

# Layers that were given as classes, as from a notebook, by the names that stand for them.
GIVEN_LAYERS: dict[str, Callable] = {}


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`. Text, which is what flags give, is parsed if need be."""
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, range):
        value = list(value)
    is_name = key == "text_field" and not str(value).startswith("[")  # a column may be called 2024
    if isinstance(value, str) and hint is not str and not is_name:
        value = _parse(value)
    try:  # what survives JSON can be stored in a checkpoint
        value = json.loads(json.dumps(value, default=_name_of if key == "ffn" else None))
    except TypeError as error:
        raise ValueError(f"{key} must be plain numbers, text, lists or dicts: {error}") from error

    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    for option in typing.get_args(hint) if is_union else [hint]:
        kind = typing.get_origin(option) or option
        if kind is Any or kind is type(value):
            return value
        if kind is Literal and value in typing.get_args(option):
            return value
        if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():  # --max_iters=1e3
            return int(value)
        if kind is bool and value in (0, 1):
            return bool(value)
        if getattr(kind, "__name__", "") in ("tuple", "Sequence") and type(value) is list:
            return value
    expected = getattr(hint, "__name__", "") if type(hint) is type else str(hint)
    expected = expected.replace("typing.", "").replace("Literal", "one of ")
    raise ValueError(f"{key} must be {expected}, not {value!r}")


def _name_of(layer: Any) -> str:
    """A class that is defined again gets a new name, so that earlier configs keep the old class."""
    if not callable(layer):
        raise TypeError(f"{layer!r} is no layer")
    inner = getattr(layer, "func", layer)  # the class inside a functools.partial
    name = f"{inner.__module__}:{inner.__name__}"
    while GIVEN_LAYERS.setdefault(name, layer) is not layer:
        name += "'"
    return name


def _parse(text: str) -> Any:
    word = text.lower() if text.lower() in ("true", "false") else text
    for parser in (json.loads, ast.literal_eval):
        try:
            return parser(word)
        except (ValueError, SyntaxError, TypeError):
            continue
    return None if text.lower() == "none" else text
