"""What stallwatch knows about each engine. Any module here that defines `PROFILE` is picked up."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Iterable

from stallwatch.watchdog.engines.profile import GENERIC, EngineProfile
from stallwatch.watchdog.model.plugins import Registry
from stallwatch.watchdog.model.rank import RankId, RankLayout


def _built_in() -> list[EngineProfile]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return sorted((each.PROFILE for each in modules if hasattr(each, "PROFILE")), key=lambda each: -each.priority)


PROFILES = Registry("stallwatch.engines", EngineProfile, lambda profile: profile.name, _built_in)


def profile_of(engine: str | None) -> EngineProfile:
    return PROFILES.get(engine or "", GENERIC)


def layout_of(engine: str | None, ranks: Iterable[RankId], configuration: str) -> RankLayout:
    """`configuration` is text that may state the parallel sizes: command lines or log lines."""
    profile = profile_of(engine)
    return RankLayout(ranks, profile.sizes_in(configuration), profile.tp_may_span_dp)


def role_in_title(title: str) -> str | None:
    roles = ((role, pattern) for engine in PROFILES.values() for role, pattern in engine.titles.items())
    return next((role for role, pattern in roles if re.search(pattern, title)), None)
