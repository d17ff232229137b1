"""Describing the public surface as JSON, and finding what a later one has broken.

A release describes itself with this module, so what it imports must exist in every release.
"""

import importlib
import inspect
import types
import typing

import click
import numpy as np

import harness
from harness.checkpoint import Checkpoint, Tensor
from harness.cli import main
from harness.conformance import check_backend
from harness.contracts import Options
from harness.plugins import installed

MODULES = [
    "harness",
    "harness.bench.contracts",
    "harness.checkpoint",
    "harness.conformance",
    "harness.contracts",
    "harness.errors",
    "harness.hookspecs",
    "harness.rope",
    "harness.samplers",
    "harness.trainer",
]
ONLY_RETURNED = {"TextStream", "Sequence", "Cache"}  # their constructors are not public
PROTOCOL = {"__call__", "__enter__", "__exit__", "__iter__", "__next__"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe(model_path):
    """Each public name's facts, by its dotted path or its command line."""
    surface = {}
    for name in MODULES:
        surface |= _module(importlib.import_module(name))
    with harness.load(model_path, "pure_python") as model:
        surface |= _returned_objects(model)
    context = click.Context(main)
    surface |= _flags("harness", main)
    for name in main.list_commands(context):
        surface |= _flags(f"harness {name}", main.get_command(context, name))
    return surface


def breaks(released, current):
    """What a program that was written against ``released`` can no longer do."""
    for name, facts in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        for fact, old in facts.items():
            new = current[name].get(fact)
            if not COMPATIBLE.get(fact, lambda old, new: old == new)(old, new):
                yield f"{name}: {fact} was {old}, and is {new}"
    for name in current.keys() - released.keys():
        if current[name].get("required") and name.rpartition(" ")[0] in released:
            yield f"{name} is new, and required"


def _accepts_old_calls(old, new):
    """Parameters are [name, kind, default]. One that is new has a default, and comes last."""
    if new is None:
        return False
    old_order, new_order = ([p for p in each if p[1] in POSITIONAL] for each in (old, new))
    added = [p for p in new if p not in old]
    return (
        new_order[: len(old_order)] == old_order
        and all(p in new for p in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


COMPATIBLE = {
    "parameters": _accepts_old_calls,
    "multiple": lambda old, new: new or not old,
    "abstract": lambda old, new: set(new or ()) <= set(old),
    **dict.fromkeys(("choices", "bases", "aliases"), lambda old, new: set(old) <= set(new or ())),
}


def _module(module):
    facts = {}
    for name, value in vars(module).items():
        home = getattr(value, "__module__", None)
        own = home == module.__name__ or not (callable(value) or inspect.ismodule(value))
        alias = typing.get_origin(value) is not None and not hasattr(np.typing, name)
        exported = name in getattr(module, "__all__", ())
        if exported or ((own or alias) and name[0] != "_" and name != "annotations"):
            facts |= _value(f"{module.__name__}.{name}", value)
    return facts


def _value(path, value):
    if inspect.isclass(value) and value.__module__.startswith("harness"):
        return _class(path, value)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return {path: {"parameters": _parameters(value)}}
    if typing.get_origin(value) is typing.Literal:
        return {path: {"choices": list(typing.get_args(value))}}
    if isinstance(value, int | float | str):
        return {path: {"value": value}}
    return {path: {}}


def _class(path, cls):
    public = [base.__name__ for base in cls.__mro__[1:] if base.__name__ != "Closable"]
    facts = {"bases": public, "abstract": sorted(getattr(cls, "__abstractmethods__", ()))}
    if cls.__name__ not in ONLY_RETURNED and {"Exception", "Protocol"}.isdisjoint(public):
        facts["parameters"] = _parameters(cls)
    if issubclass(cls, tuple):  # plugins unpack these, so not even one may be added
        facts["fields"] = list(cls._fields)
    return {path: facts} | _members(path, cls, dir(cls))


def _members(path, owner, names):
    facts = {}
    for name in names:
        inherited = hasattr(tuple, name) or hasattr(Exception, name)
        if (name in PROTOCOL or name[0] != "_") and not inherited:
            member = inspect.getattr_static(owner, name)
            if isinstance(member, types.FunctionType | classmethod) or inspect.isclass(owner):
                facts |= _value(f"{path}.{name}", getattr(owner, name))
            else:
                facts[f"{path}.{name}"] = {}
    return facts


def _returned_objects(model):
    """Attributes that only instances have, and classes that no public module names."""
    shapes = model.config.tensor_shapes().items()
    tensors = {name: Tensor.from_array(name, np.ones(shape, np.float32)) for name, shape in shapes}
    checkpoint, backend = Checkpoint(model.config, tensors), installed().backend("pure_python")
    report = check_backend(backend, quick=True)
    objects = {
        "Model": model,
        "Config": model.config,
        "Checkpoint": checkpoint,
        "Completion": model.generate_batch([[1]], max_tokens=1)[0],
        "Report": report,
        "Outcome": report.outcomes[0],
    }
    facts = {}
    for name, each in objects.items():
        facts |= _members(f"<{name}>", each, dir(each))
    tokenizer = next(cls for cls in type(model.tokenizer).__mro__ if cls.__name__ == "Tokenizer")
    facts |= _members("<Tokenizer>", model.tokenizer, {*dir(tokenizer), *tokenizer.__annotations__})
    for each in backend.load(checkpoint, Options()), backend.trainer(checkpoint, Options()):
        own = {"config", "spans", "parameters", "gradients", "first_moments", "second_moments"}
        facts |= _members(f"<{type(each).__base__.__name__}>", each, own & set(vars(each)))
    keywords = typing.get_args(typing.get_type_hints(harness.Model.generate)["settings"])[0]
    return facts | {f"generate({name}=)": {} for name in keywords.__annotations__}


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _flags(path, command):
    facts, places = {path: {}}, iter(range(len(command.params)))
    for parameter in command.params:
        about = parameter.to_info_dict()
        kept = {key: about.get(key) for key in ("required", "nargs", "multiple", "is_flag")}
        kept["default"] = repr(about["default"]) if about["default"] else None
        kept |= {key: about["type"].get(key) for key in ("param_type", "min", "max")}
        if "choices" in about["type"]:
            kept["choices"] = list(about["type"]["choices"])
        is_argument = isinstance(parameter, click.Argument)
        names = [f"<{next(places)}>"] if is_argument else parameter.opts + parameter.secondary_opts
        facts |= {f"{path} {name}": kept | {"aliases": names} for name in names}
    return facts
