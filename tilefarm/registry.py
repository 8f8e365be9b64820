"""The one mechanism behind every extension point: parts by name, ours and other packages'."""

import functools
import importlib.metadata
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint
from typing import Any, TypeVar

from tilefarm.errors import TilefarmError, suggest

T = TypeVar("T")

GROUPS = ("tilefarm.generators", "tilefarm.templates", "tilefarm.languages", "tilefarm.devices")


class PluginError(TilefarmError):
    """Another package's entry point cannot be used. The message names it and its package."""


@functools.cache
def _entry_points(group: str) -> list[EntryPoint]:
    """The installed entry points. It reads every installed package's metadata, so it runs once."""
    return sorted(importlib.metadata.entry_points(group=group), key=operator.attrgetter("name"))


def packages() -> dict[str, str]:
    """The version of each installed package that has a plug-in. None of them is imported."""
    entries = (entry for group in GROUPS for entry in _entry_points(group))
    return {entry.dist.name: entry.dist.version for entry in entries if entry.dist}


def _package(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else "an unknown package"


def _broken(entry: EntryPoint, reason: str) -> PluginError:
    return PluginError(
        f"the plug-in `{entry.name} = {entry.value}` in {entry.group} cannot be used: {reason}. "
        f"Repair or uninstall {_package(entry)}."
    )


class Registry(Mapping[str, T]):
    """The parts of one kind: tilefarm's own in their order, and then the plug-ins by name.

    A plug-in is an entry point in `group` that names a subclass of `interface`. It is imported when
    it is first asked for, and `make` turns the class into the part. Asking for one of tilefarm's
    own parts reads no metadata, so a worker that needs no plug-in pays for none.
    """

    def __init__(
        self,
        group: str,
        interface: type,
        builtin: Mapping[str, T],
        make: Callable[[Any], T] = operator.call,
    ) -> None:
        assert group in GROUPS
        self.group, self.builtin = group, builtin
        self._interface, self._make = interface, make
        self._loaded: dict[str, T] = {}

    @functools.cached_property
    def _plugins(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        for entry in _entry_points(self.group):
            if entry.name in self.builtin:
                raise _broken(entry, "tilefarm has one of that name")
            if entry.name in found:
                raise _broken(entry, f"{_package(found[entry.name])} has one of that name")
            found[entry.name] = entry
        return found

    def __iter__(self) -> Iterator[str]:
        yield from self.builtin
        yield from self._plugins

    def __len__(self) -> int:
        return len(self.builtin) + len(self._plugins)

    def __contains__(self, name: object) -> bool:
        return name in self.builtin or name in self._plugins

    def __getitem__(self, name: str) -> T:
        """Raises PluginError if the name is that of a plug-in that cannot be loaded."""
        if name in self.builtin:
            return self.builtin[name]
        if name not in self._loaded:
            self._loaded[name] = self._load(self._plugins[name])
        return self._loaded[name]

    def require(self, name: str) -> T:
        """As `registry[name]`, but an unknown name is an error for the user to read."""
        if name not in self:
            raise PluginError(f"{self.group} has no {name!r} here. {suggest(name, self)}")
        return self[name]

    def provider(self, name: str) -> str:
        """The package and version that a plug-in comes from. Empty for any other name."""
        if name in self.builtin or name not in self._plugins:
            return ""
        return _package(self._plugins[name])

    def _load(self, entry: EntryPoint) -> T:
        try:
            found = entry.load()
            if not (isinstance(found, type) and issubclass(found, self._interface)):
                raise TypeError(f"it is no subclass of tilefarm.extend.{self._interface.__name__}")
            if inspect.isabstract(found):
                missing = sorted(vars(found)["__abstractmethods__"])
                raise TypeError(f"it does not define {', '.join(missing)}")
            return self._make(found)
        except Exception as error:  # Importing another's package can raise anything.
            raise _broken(entry, f"{type(error).__name__}: {error}") from error
