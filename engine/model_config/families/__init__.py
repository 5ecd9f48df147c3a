"""The architectures that our own decoder runs. To add one, put a file with a `FAMILY` here."""

import importlib
import pkgutil

from stallwatch.engine.model_config.family import Family

FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
]
