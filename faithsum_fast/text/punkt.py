"""Sentences by NLTK's Punkt algorithm with our own word lists, so nothing is downloaded.

`import nltk` runs every part of NLTK, and through them SciPy and scikit-learn, which takes over a second. So Punkt
and the few modules that it needs are run under private names, without their packages' `__init__.py`. The real
package is not touched, and can be imported before or after.
"""

import builtins
import re
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

from faithsum_fast.text.boundaries import ITEM_NUMBER
from faithsum_fast.text.spans import Spans, stripped

_ABBREVIATIONS = """
    mr mrs ms dr prof sr jr st rev fr hon gov sen rep pres gen col lt maj capt cmdr adm sgt cpl pvt det insp supt
    jan feb aug sept sep oct nov dec inc corp co ltd bros dept univ ave blvd mt ft vs v e.g i.e cf approx
    u.s u.k u.n u.s.a d.c l.a n.y n.j a.m p.m ph.d p.l u.s.c h.r calif fla
"""
# After an abbreviation or an initial, these words, capitalised, begin a new sentence.
_SENTENCE_STARTERS = """
    the he she it they we but however in this that there these those his her their when while if some many
"""
_PUNKT, _PRIVATE = "nltk.tokenize.punkt", "_faithsum_"
_lock = RLock()


def spans(text: str, keep_numbers: bool) -> Spans:
    """Every line break ends a sentence. With `keep_numbers`, the dot of a list item's number does not."""
    found, line_start = Spans(), 0
    for line in text.splitlines(keepends=True):
        number = None  # where an item's number begins, while it waits for its sentence
        # Punkt misses sentence ends among no-break and other Unicode spaces.
        own = [stripped(line, *span) for span in tokenizer().span_tokenize(re.sub(r"\s", " ", line))]
        own = [(start, end) for start, end in own if start < end]
        for index, (start, end) in enumerate(own, 1):
            start, number = start if number is None else number, None
            if keep_numbers and index < len(own) and ITEM_NUMBER.fullmatch(line, start, end):
                number = start
            else:
                found.append((line_start + start, line_start + end))
        line_start += len(line)
    return found


@cache
def tokenizer() -> Any:
    module = _punkt()
    parameters = module.PunktParameters()
    parameters.abbrev_types, parameters.sent_starters = set(_ABBREVIATIONS.split()), set(_SENTENCE_STARTERS.split())
    return module.PunktSentenceTokenizer(parameters)


def _punkt() -> ModuleType:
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
