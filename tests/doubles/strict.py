"""Shapes a double after real bindings: a name, enum member or call signature that they lack is an error.

Run as a script, it prints the description of the bindings in the module that it is given.
"""

import enum
import importlib
import json
import re
import sys

_TYPES = {"str": str, "int": int, "typing.SupportsInt": int, "bool": bool}


def _signatures(function, name):
    """Each overload's parameters, as [type, has a default], from pybind11's docstring."""
    found = []
    for inside in re.findall(rf"^\s*(?:\d+\. )?{name}\((.*)\) -> ", function.__doc__ or "", re.MULTILINE):
        flat = re.sub(r"<[^<>]*>|\[[^\[\]]*\]", "", inside)
        parts = [part.partition(": ")[2] for part in flat.split(", ") if part and not part.startswith("self:")]
        found.append([[part.partition(" = ")[0], " = " in part] for part in parts])
    return found


def describe(bindings):
    def member(owner, name):
        value = getattr(owner, name)
        if isinstance(value, property):
            return {"writable": value.fset is not None}
        return {"overloads": _signatures(value, name)} if callable(value) and not isinstance(value, type) else {}

    api = {"enums": {}, "classes": {}, "module": {}}
    for name in (item for item in dir(bindings) if not item.startswith("_")):
        value = getattr(bindings, name)
        if hasattr(value, "__members__") and isinstance(value, type):
            api["enums"][name] = {key: int(item) for key, item in value.__members__.items()}
        elif isinstance(value, type):
            names = (item for item in dir(value) if not item.startswith("_") or item == "__init__")
            api["classes"][name] = {item: member(value, item) for item in names}
        else:
            api["module"][name] = member(bindings, name)
    return api


class Bindings:
    """Converts between what the product sees, which follows `api`, and the objects that do the work."""

    def __init__(self, api, real):
        self.api, self.real = api, real
        self.enums = {name: enum.IntEnum(name, members) for name, members in api["enums"].items()}

    def outward(self, value):
        kind = type(value).__name__
        if kind in self.enums:
            return self.enums[kind][value.name]
        return Checked(self, value) if kind in self.api["classes"] and kind not in ("Dims", "IHostMemory") else value

    def inward(self, value):
        if isinstance(value, enum.IntEnum):
            return getattr(getattr(self.real, type(value).__name__, None), value.name, value)
        return value.__dict__["inner"] if isinstance(value, Checked) else value

    def _fits(self, argument, declared):
        short = declared.rpartition(".")[2].rpartition("::")[2]
        if short in self.enums or isinstance(argument, enum.IntEnum):
            return type(argument).__name__ == short
        if isinstance(argument, Checked):
            return type(self.inward(argument)).__name__ in short
        return isinstance(argument, _TYPES.get(declared.partition(" | ")[0], object))

    def function(self, label, description, function):
        def call(*arguments):
            overloads = description["overloads"]
            assert not overloads or any(
                sum(not optional for _, optional in parameters) <= len(arguments) <= len(parameters)
                and all(self._fits(item, declared) for item, (declared, _) in zip(arguments, parameters, strict=False))
                for parameters in overloads
            ), f"{label}{arguments} fits none of {overloads}"
            return self.outward(function(*map(self.inward, arguments)))

        return call


class Checked:
    def __init__(self, bindings, inner):
        self.__dict__.update(bindings=bindings, inner=inner, members=bindings.api["classes"][type(inner).__name__])

    def __getattr__(self, name):
        if name not in self.members:
            raise AttributeError(f"the real {type(self.inner).__name__} has no {name}")
        value, description = getattr(self.inner, name), self.members[name]
        return (
            self.bindings.function(name, description, value)
            if "overloads" in description
            else self.bindings.outward(value)
        )

    def __setattr__(self, name, value):
        assert self.members.get(name, {}).get("writable"), f"the real {type(self.inner).__name__} cannot set {name}"
        setattr(self.inner, name, self.bindings.inward(value))


if __name__ == "__main__":
    print(json.dumps(describe(importlib.import_module(sys.argv[1]))))
