"""The JSON Schema of a sweep file, for editors: the model's, with the short forms it takes."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from tilefarm.codegen import targets
from tilefarm.tuner.sweep import Sweep

_RANGE = {
    "type": "object",
    "properties": {key: {} for key in ("from", "to", "step", "powers_of_two")},
    "additionalProperties": False,
}


class _AsTyped(GenerateJsonSchema):
    schema_dialect = "http://json-schema.org/draft-07/schema#"  # the one that editors know best

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """Where the model converts a value first, one item stands for a list, or else text does."""
        full = super().function_before_schema(schema)
        if "anyOf" in full:
            return full
        return {"anyOf": [full, full.get("items", {"type": "string"})]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def text() -> str:
    schema = Sweep.model_json_schema(schema_generator=_AsTyped)
    keys, names = schema["properties"], {"enum": list(targets.NAMES)}
    keys["targets"]["anyOf"] = [{"type": "array", "items": names}, names]
    scalar = {"type": ["number", "string", "boolean"]}
    keys["space"]["additionalProperties"] = {
        "anyOf": [{"type": "array", "items": scalar, "minItems": 1}, scalar, _RANGE]
    }
    return json.dumps({"$schema": _AsTyped.schema_dialect, **schema}, indent=1)
