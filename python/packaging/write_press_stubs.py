"""Write presses.pyi, as type checkers and editors cannot see classes that are made at import.

usage: write_press_stubs.py PACKAGE_FOLDER

It imports the package, so a wheel that would not load fails to build.
"""

import dataclasses
import importlib
import sys
import textwrap
from pathlib import Path
from typing import Any

OPENING = """from dataclasses import dataclass, field

from ._press import BasePress, BuiltinPress, BuiltinScorer, PressLike
"""


def declaration(parameter: dataclasses.Field[Any]) -> str:
    return f"{parameter.name}: {parameter.type} = {'field(default=..., kw_only=True)' if parameter.kw_only else '...'}"


def stub(press: type) -> str:
    body = "\n".join([f'"""{press.__doc__}\n"""', *map(declaration, dataclasses.fields(press))])
    return f"@dataclass\nclass {press.__name__}({press.__bases__[0].__name__}):\n{textwrap.indent(body, '    ')}\n"


def main(package: Path) -> None:
    sys.path.insert(0, str(package.parent))
    presses = importlib.import_module("libkvpress.presses")
    stubs = [stub(getattr(presses, name)) for name in presses.__all__]
    (package / "presses.pyi").write_text("\n".join([OPENING, f"__all__ = {presses.__all__}\n", *stubs]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
