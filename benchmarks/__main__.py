"""The command line. Each module in `speed/` and `fidelity/` is a command, with a `main` and its help as docstring."""

import ast
import sys
from pathlib import Path

from cyclopts import App

from kvtui.errors import KvtuiError


def _docstring(path: Path) -> str | None:
    """Read it from the source, because importing a benchmark takes seconds."""
    return ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))


def _commands(root: Path) -> App:
    app = App(name="benchmarks", help=_docstring(root / "__init__.py"), help_format="plaintext", version_flags=[])
    for folder in (root / "speed", root / "fidelity"):
        app.command(group := App(name=folder.name, help=_docstring(folder / "__init__.py")))
        for path in sorted(folder.glob("[!_]*.py")):
            target = f"benchmarks.{folder.name}.{path.stem}:main"
            group.command(target, name=path.stem.replace("_", "-"), help=_docstring(path))
    return app


if __name__ == "__main__":
    try:
        _commands(Path(__file__).parent)()
    except KvtuiError as error:
        sys.exit(str(error))
