import ast
import re
import sys
from pathlib import Path

import snugfit

SOURCE = Path(snugfit.__file__).parent
LAYERS = [
    "sizes",
    "errors",
    "packages",
    "terminal",
    "atomic",
    "processes",
    "plots",
    "planner",
    "runtime",
    "diagnostics",
    "integrations",
    "text",
    "training",
    "recipes",
    "cli",
    "__main__",
]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    return [file for file in SOURCE.rglob("*.py") if file != SOURCE / "__init__.py"]


def test_imports_point_one_way():
    for file in modules():
        layer = LAYERS.index(file.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for name in imports_of(file):
            if name.startswith("snugfit.") and name != "snugfit.__version__":
                assert LAYERS.index(name.split(".")[1]) <= layer, f"{file} imports {name}"


def test_the_library_needs_nothing_from_the_train_extra():
    files = [*(SOURCE / "runtime").rglob("*.py"), *(SOURCE / "diagnostics").rglob("*.py")]
    needed = {name.split(".")[0] for file in files for name in imports_of(file)}
    assert needed - sys.stdlib_module_names <= {"snugfit", "torch", "numpy", "psutil"}


def test_the_planner_stands_alone():
    needed = {name for file in (SOURCE / "planner").rglob("*.py") for name in imports_of(file)}
    assert {name.split(".")[0] for name in needed} - sys.stdlib_module_names == {"snugfit", "numpy", "numba"}
    assert {name.split(".")[1] for name in needed if name.startswith("snugfit.")} == {
        "planner",
        "errors",
        "processes",
    }


def test_private_torch_names_are_used_in_one_module():
    def private_names(file):
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        names = [*imports_of(file), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
        return [name for name in names if re.fullmatch(r"torch(\.\w+)*\._[^_].*", name)]

    assert [file.name for file in modules() if private_names(file)] == ["internals.py"]
