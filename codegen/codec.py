"""Dataclasses to JSON and back, checked against their annotations.

Expressions share subtrees, so a document lists each node once and refers to it by position.
This module stands in for pydantic, which a machine that only compiles and times may lack.
"""

import base64
import dataclasses
import hashlib
import json
import types
import typing
from typing import Any, TypeVar

from tilefarm.codegen import dtypes
from tilefarm.codegen.expr import Expr

T = TypeVar("T")

# The metadata of a field that is left out while it is empty, so that older fingerprints hold.
SPARSE = {"sparse": True}


def dumps(value: object) -> str:
    """Write dataclasses as JSON. Equal values give equal text, so the text can be hashed."""
    rows: list[list[object]] = []
    positions: dict[Expr, int] = {}

    def encode(item: Any) -> object:
        if isinstance(item, Expr):
            if item not in positions:
                # JSON has no infinity, so a float travels as its exact hexadecimal text.
                attr = {"float": item.attr.hex()} if isinstance(item.attr, float) else item.attr
                rows.append([item.op, item.dtype, [encode(a) for a in item.args], attr])
                positions[item] = len(rows) - 1
            return positions[item]
        if isinstance(item, bytes):
            return base64.b64encode(item).decode()
        values = ((field, getattr(item, field.name)) for field in dataclasses.fields(item))
        return {field.name: value for field, value in values if value or field.metadata != SPARSE}

    # `rows` fills while `value` is written, so it must come second.
    return json.dumps({"value": value, "nodes": rows}, default=encode)


def loads(kind: type[T], text: str | bytes) -> T:
    """Read a `kind` from JSON.

    Raises ValueError unless `text` is what `dumps` writes for a `kind`.
    """
    try:
        document = json.loads(text)
        table: list[Expr] = []
        for op, dtype, args, attr in document["nodes"]:
            if dtype not in dtypes.NUMPY:
                raise ValueError(f"unknown element type {dtype!r}")
            value = float.fromhex(attr["float"]) if isinstance(attr, dict) else attr
            table.append(Expr(op, dtype, [table[i] for i in args], value))
        return _decode(kind, document["value"], table)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a field is missing or misshapen: {error}") from None


def fingerprint(value: object) -> str:
    """A short name that changes whenever the content does."""
    return hashlib.sha256(dumps(value).encode()).hexdigest()[:24]


def _decode(kind: Any, data: Any, table: list[Expr]) -> Any:
    """JSON data as a value of the annotated type `kind`. `table` holds the expressions."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        if data is None and types.NoneType in args:
            return None
        return _decode(type(data) if type(data) in args else args[0], data, table)
    if origin is tuple:
        return tuple(_decode(args[0], item, table) for item in data)
    if origin is dict:
        return {key: _decode(args[1], item, table) for key, item in data.items()}
    if kind is Expr:
        return table[data]
    if kind is bytes:
        return base64.b64decode(data, validate=True)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{key: _decode(hints[key], item, table) for key, item in data.items()})
    if not isinstance(data, int | float if kind is float else kind):
        raise ValueError(f"expected {kind.__name__}, found {data!r:.40}")
    return data
