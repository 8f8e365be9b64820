"""The packaged examples, for the benchmarks and the tests to vary."""

from typing import Any

from tilefarm.tuner.sweep import loader


def sweep(name: str) -> dict[str, Any]:
    """Its keys, with file names that hold in any folder."""
    file = loader.load(loader.example(name))
    keys = file.sweep.model_dump(exclude_defaults=True)
    section = keys.get("kernel", keys)
    for key in section.keys() & {"input", "source", "reference"}:
        section[key] = str(file.resolve(section[key]))
    return keys
