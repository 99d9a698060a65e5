"""Holds the scripts that become an export's infer.py. They import nothing of this package once they are there."""

from __future__ import annotations

from pathlib import Path

_IMPORTS_START = "from __future__ import annotations\n"
_AFTER_FURTHER_IMPORTS = "from pathlib import Path\n"
_MAIN = '\nif __name__ == "__main__":\n'
_OWN_IMPORT = "\nfrom pipeline.deploy.infer import "


def source(kind: str | None) -> str:
    """Returns infer.py for one engine, or for a `chain` or `generation` with the class that runs an engine put in."""
    engine = Path(__file__).parent.with_name("infer.py").read_text(encoding="utf-8")
    if kind is None:
        return engine
    docstring, _, rest = Path(__file__).with_name(f"{kind}.py").read_text(encoding="utf-8").partition(_IMPORTS_START)
    imports, _, rest = rest.partition(_OWN_IMPORT)
    shared = engine[engine.index(_IMPORTS_START) + len(_IMPORTS_START) : engine.index(_MAIN)]
    further = [line for line in imports.splitlines(keepends=True) if line not in shared.splitlines(keepends=True)]
    shared = shared.replace(_AFTER_FURTHER_IMPORTS, "".join(further) + _AFTER_FURTHER_IMPORTS, 1)
    return docstring + _IMPORTS_START + shared + rest.partition("\n\n")[2]
