import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support.runs import ROOT


def test_all_that_the_product_imports_is_a_declared_dependency():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    own, project = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], settings["project"]

    def normal(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    imported = set()
    for file in (file for package in own for file in (ROOT / package).rglob("*.py") if "systems" not in file.parts):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported |= {name.partition(".")[0] for name in names}
    required = project["dependencies"] + project["optional-dependencies"]["eval"]
    declared, providers = set(map(normal, required)), packages_distributions()
    pinned_by_another = {"pydantic_core", "jaxlib"}
    outside = imported - set(own) - sys.stdlib_module_names - pinned_by_another
    assert {name for name in outside if not declared & set(map(normal, providers.get(name, [])))} == set()
