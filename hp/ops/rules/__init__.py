"""The rules, a file a family. They share `helpers`, and don't import each other. `load` enters them in the table."""

import importlib
import pkgutil


def load() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
