"""Built-in items by name, with those that other packages add through an entry point group."""

from __future__ import annotations

import logging
from collections import UserDict
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib.metadata import entry_points
from typing import TypeVar

T = TypeVar("T")


class Registry(UserDict[str, T]):
    """Loads on first use, so that a plugin can import the package that holds the registry."""

    def __init__(
        self, group: str, kind: type[T], name_of: Callable[[T], str], built_in: Callable[[], Iterable[T]]
    ) -> None:
        self._group, self._kind, self._name_of, self._built_in = group, kind, name_of, built_in

    @cached_property
    def data(self) -> dict[str, T]:  # type: ignore[override]
        built_in = {self._name_of(item): item for item in self._built_in()}
        added: dict[str, T] = {}
        for entry_point in entry_points(group=self._group):
            try:
                item = entry_point.load()
                if not isinstance(item, self._kind):
                    raise TypeError(f"expected {self._kind.__name__}, got {type(item).__name__}")
                if (name := self._name_of(item)) in built_in | added:
                    raise ValueError(f"the name {name!r} is taken")
                added[name] = item
            except (Exception, SystemExit) as error:
                message = "stallwatch: Skipping the plugin %s (%r). Fix or uninstall its package."
                logging.getLogger(__name__).warning(message, entry_point.value, error)
        return added | built_in  # a plugin is the more specific, as a fork of a built-in engine is
