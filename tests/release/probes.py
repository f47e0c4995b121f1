"""What pin.py asks of a release, and the tests ask again of every later commit. It uses only the public interface."""

import inspect
import re
from importlib import import_module

import click
import torch
from click.testing import CliRunner
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import faithsum_fast.prom  # noqa: F401  (it tells the Auto classes about PROM)
from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.cli import main

MODULES = ("faithsum_fast", "faithsum_fast.prom", "faithsum_fast.solver", "faithsum_fast.context_partitioner")


def faithsum(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def transformers_model(folder):
    kind = AutoModelForSeq2SeqLM if AutoConfig.from_pretrained(folder).is_encoder_decoder else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)


def answers(summarizer, case, rows):
    """The case's result rows, less the input that they repeat."""
    results = getattr(summarizer, case["call"])(rows, **case["options"])
    return [{name: value for name, value in result.to_dict().items() if name != "input"} for result in results]


def differences(old, new, where=""):
    """Where `new` departs from `old`. It may have more fields, and its numbers may differ by rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            yield from differences(old[name], new[name], f"{where}.{name}") if name in new else [f"no {where}.{name}"]
    elif isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif isinstance(old, float) and isinstance(new, int | float):
        if not abs(old - new) <= 2e-3 * max(1, abs(old)):
            yield f"{where} was {old} and is {new}"
    elif old != new:
        yield f"{where} was {old!r} and is {new!r}"


def signatures():
    """Each public name and member, with its parameters as [name, kind, whether it is required]."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            for member in _own_members(value):
                found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def _own_members(value):
    bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("faithsum_fast")]
    return sorted({name for base in bases for name in vars(base) if not name.startswith("_")})


def _parameters(value):
    if not callable(value) or not getattr(value, "__module__", "").startswith("faithsum_fast"):
        return []
    if inspect.isclass(value) and not getattr(value.__init__, "__module__", "").startswith("faithsum_fast"):
        return []  # an inherited constructor changes with the version of Python or transformers
    return [
        [each.name, each.kind.name, each.default is each.empty and not each.kind.name.startswith("VAR")]
        for each in inspect.signature(value).parameters.values()
    ]


def accepts(summarizer: Summarizer, call, keyword):
    try:
        list(getattr(summarizer, call)([], **{keyword: None}))
    except FaithsumError:
        return False
    return True


def commands(command=main, name="faithsum"):
    yield name, command
    context = click.Context(command)
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, child), f"{name} {child}")


def flags():
    """For each command, every spelling of its options and its arguments in order."""
    options = [option for _, command in commands() for option in command.params]
    words = sorted({word for option in options for word in getattr(option.type, "choices", ())})
    return {
        name: {
            spelling: {
                "values": 0 if getattr(option, "is_flag", False) else option.nargs,
                "required": option.required,
                "choices": _choices(option, words),
            }
            for option in command.params
            for spelling in (*option.opts, *option.secondary_opts)
        }
        for name, command in commands()
    }


def _choices(option, words):
    if option.name == "metrics":
        return re.findall(r"\w+", option.help.partition(":")[2].replace(" or ", " "))
    if option.metavar != "LIST":
        return list(getattr(option.type, "choices", ()))
    return [word for word in words if _takes(option, word)]


def _takes(option, word):
    try:
        option.callback(None, option, word)
    except click.BadParameter:
        return False
    return True
