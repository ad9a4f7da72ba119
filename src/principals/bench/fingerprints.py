"""Hashes of the library's own code, so that no stored result outlives the code that gave it."""

import ast
import hashlib
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


@cache
def fingerprint(*modules: str) -> str:
    """Of modules or packages within principals. Comments, docstrings and layout do not count."""
    digest = hashlib.sha256()
    for module in modules:
        path = ROOT.joinpath(*module.split("."))
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]:
            tree = ast.parse(file.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
                    node.body[0] = ast.Pass()
            digest.update(ast.unparse(tree).encode())
    return digest.hexdigest()[:8]
