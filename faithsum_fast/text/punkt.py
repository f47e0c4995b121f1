"""Imports NLTK's Punkt module alone.

`import nltk` runs every part of NLTK, and through them SciPy and scikit-learn, which takes over a second. So Punkt
and the few modules that it needs are run under private names, without their packages' `__init__.py`. The real
package is not touched, and can be imported before or after.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

_PUNKT, _PRIVATE = "nltk.tokenize.punkt", "_faithsum_"
_lock = RLock()


def punkt() -> ModuleType:
    try:
        return sys.modules.get(_PUNKT) or _load(_PUNKT)
    except (ImportError, AttributeError, OSError):  # an NLTK that is laid out differently, or is zipped
        return import_module(_PUNKT)


def _load(name: str) -> ModuleType:
    with _lock:
        if (private := _PRIVATE + name) in sys.modules:
            return sys.modules[private]
        if (package := find_spec("nltk")) is None or package.origin is None:
            raise ImportError("nltk is not installed")
        path = Path(package.origin).parent.joinpath(*name.split(".")[1:])
        if path.is_dir():
            return ModuleType(private)
        spec = spec_from_file_location(private, path.with_suffix(".py"))
        assert spec is not None and spec.loader is not None
        module = sys.modules[private] = module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[private]
            raise
        return module


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    """The `import` statement of those modules. It serves `from nltk... import ...` and passes on the rest."""
    if name.partition(".")[0] != "nltk" or not fromlist:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = _load(name)
    for member in fromlist:
        if not hasattr(module, member):
            setattr(module, member, _load(f"{name}.{member}"))
    return module
