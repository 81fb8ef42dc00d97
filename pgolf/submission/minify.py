"""Python source without what only its readers need. Names stay, so that it can still be reviewed."""

import ast

# Other decorators may register what they wrap, or read its annotations, as torch.library and Triton do.
_INERT = {"abstractmethod", "cache", "cached_property", "classmethod", "contextmanager", "dataclass", "no_grad"}
_INERT |= {"lru_cache", "property", "staticmethod"}

Definition = ast.FunctionDef | ast.ClassDef


def is_inert(definition: Definition) -> bool:
    """Whether defining it does nothing but bind its name."""
    names = (ast.unparse(decorator).partition("(")[0].rpartition(".")[2] for decorator in definition.decorator_list)
    return _INERT.issuperset(names)


def strip(tree: ast.Module) -> None:
    """Take out docstrings, and the types that nothing reads. Those of fields stay: settings are checked by them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | Definition):
            if ast.get_docstring(node) is not None:
                del node.body[0]
            node.body = [child for child in node.body if not _is_for_type_checkers(child)] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef) and is_inert(node):
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None


def unparse(statements: list[ast.stmt], source: str) -> str:
    """F-strings stay as `source` has them: Python 3.12 would rewrite them with quotes that 3.11 cannot parse."""
    lines = source.encode().splitlines(keepends=True)  # columns count bytes

    class Verbatim(ast.NodeTransformer):
        def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Name:
            *before, last = lines[node.lineno - 1 : node.end_lineno]
            text = b"".join([*before, last[: node.end_col_offset]])[node.col_offset :].decode()
            return ast.Name(f"({text})" if "\n" in text else text)

    return ast.unparse(Verbatim().visit(ast.Module(statements, []))) + "\n"


def _is_for_type_checkers(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING" and not statement.orelse
