"""Generate API entries from source text. nbdev's `show_doc` omits methods and the comments on dataclass fields."""

import ast
from textwrap import dedent

from nbdev.showdoc import showdoc_nm


def _get_source(node, lines, end):
    return "\n".join(lines[min(n.lineno for n in [node, *getattr(node, "decorator_list", [])]) - 1 : end]).rstrip()


def _get_signature(node, lines):
    "Return a definition's source up to its body, including comments."
    first = node.body[0]
    return _get_source(node, lines, min(n.lineno for n in [first, *getattr(first, "decorator_list", [])]) - 1)


def _render_entry(title, code, node):
    return f"{title}\n\n```python\n{dedent(code)}\n```\n\n{ast.get_docstring(node) or ''}\n"


class Reference:
    "Renders the API entries of one notebook, cell by cell."

    def __init__(self):
        self.private_constructors = {}  # The constructors of private classes, displayed for their subclasses

    def render_cell(self, source):
        "Return Markdown for the public functions and classes in `source`."
        lines = source.splitlines()
        entries = []
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef):
                entries += self._render_class(node, lines)
            elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                entries.append(_render_entry(f"### `{showdoc_nm(node)}`", _get_signature(node, lines), node))
        return "\n".join(entries)

    def _render_class(self, cls, lines):
        methods = [n for n in cls.body if isinstance(n, ast.FunctionDef)]
        init = [_get_signature(f, lines) for f in methods if f.name == "__init__"]
        init = init or [text for base in cls.bases for text in self.private_constructors.get(ast.unparse(base), [])]
        if cls.name.startswith("_"):
            self.private_constructors[cls.name] = init
            return []
        fields = [_get_source(n, lines, n.end_lineno) for n in cls.body if isinstance(n, ast.AnnAssign | ast.Assign)]
        public_methods = [f for f in methods if not f.name.startswith("_") and ast.get_docstring(f)]
        return [
            _render_entry(f"### `{cls.name}`", "\n".join([_get_signature(cls, lines), *fields, *init]), cls),
            *(_render_entry(f"#### `.{f.name}`", _get_signature(f, lines), f) for f in public_methods),
        ]
