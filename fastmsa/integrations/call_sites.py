"""Finds, in a module's `forward`, the calls whose results are sliced at once or only returned.

In `self.encoder(x)[:, :8]` the whole result has no name, so on any input and any branch nothing
but the subscript can read it. `forward` is compiled again with each such call going through a
function of ours, which may then wait for the subscript before it computes anything.
"""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

# Keyword arguments that the recompiled function gains. Each is called as (module, *arguments).
SLICED, RETURNED = "_fastmsa_sliced", "_fastmsa_returned"

type Path = tuple[str | int, ...]  # `self.blocks[0]` is ("blocks", 0)


class CallSites(NamedTuple):
    """The recompiled code, the sliced calls with their subscripts as text, and the final call."""

    code: CodeType
    sliced: list[tuple[Path, str]]
    returned: Path | None

    def function(self, original: Any) -> Callable[..., Any]:
        """The recompiled function, with the globals, defaults and closure of the `original`."""
        function = FunctionType(
            self.code, original.__globals__, None, original.__defaults__, original.__closure__
        )
        function.__kwdefaults__ = original.__kwdefaults__
        return function


def follow(module: nn.Module, path: Path) -> Any:
    """The submodule at `path`, or None."""
    found: Any = module
    for key in path:
        try:
            found = getattr(found, key) if isinstance(key, str) else found[key]
        except (AttributeError, LookupError, TypeError):
            return None
    return found


def _path(node: ast.expr) -> Path | None:
    match node:
        case ast.Name("self"):
            return ()
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(int() | str() as key)):
            start = _path(owner)
            return None if start is None else (*start, key)
    return None


def _reroute(call: ast.Call, through: str) -> Path | None:
    path = _path(call.func)
    if path:
        call.args.insert(0, call.func)
        call.func = ast.copy_location(ast.Name(through, ast.Load()), call.func)
    return path


def _reroute_sliced(function: ast.FunctionDef) -> Iterator[tuple[Path, str]]:
    for node in [node for statement in function.body for node in ast.walk(statement)]:
        match node:
            case ast.Subscript(
                ast.Call() as call,
                ast.Tuple([ast.Slice(), ast.Slice(upper=ast.expr()) | ast.Constant(int()), *_]),
                ast.Load(),
            ) if path := _reroute(call, SLICED):
                yield path, ast.unparse(ast.Subscript(ast.Name(""), node.slice))


def _reroute_returned(function: ast.FunctionDef, code: CodeType) -> Path | None:
    """Only the last statement counts, where no `with` or `try` can end before the rows are made."""
    match function.body:
        case [*_, ast.Return(ast.Call() as call)]:
            return _reroute(call, RETURNED)
        case [*_, ast.Assign([ast.Name(name)], ast.Call() as call), ast.Return(ast.Name(result))]:
            if name == result and name in code.co_varnames and name not in code.co_cellvars:
                return _reroute(call, RETURNED)
    return None


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, so that `super()` and private names keep their meaning."""
    codes = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        if (code.co_qualname, code.co_firstlineno) == (like.co_qualname, like.co_firstlineno):
            return code
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _source_tree(code: CodeType, filename: str) -> ast.Module | None:
    """The source, if it is at hand and compiles to the very `code` that is running."""
    try:
        whole = ast.parse("".join(linecache.getlines(filename)))
        # A notebook compiles each statement of a cell alone, which changes the bytecode.
        alone = [s for s in whole.body if s.lineno <= code.co_firstlineno <= (s.end_lineno or 0)]
        return next((t for t in (whole, ast.Module(alone, [])) if _compile(t, code) == code), None)
    except SyntaxError:  # the file was edited after its import
        return None


@cache
def find_call_sites(code: CodeType, filename: str) -> CallSites | None:
    """None where the source cannot be read. Equal code objects may lie in different files."""
    tree = _source_tree(code, filename)
    if tree is None or code.co_flags & inspect.CO_GENERATOR:
        return None
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name == code.co_name:
            first_line = min([function.lineno, *[node.lineno for node in function.decorator_list]])
            if first_line == code.co_firstlineno:
                sliced, returned = (
                    list(_reroute_sliced(function)),
                    _reroute_returned(function, code),
                )
                function.args.kwonlyargs += [ast.arg(SLICED), ast.arg(RETURNED)]
                function.args.kw_defaults += [None, None]
                rerouted = _compile(ast.fix_missing_locations(tree), code)
                assert rerouted is not None
                return CallSites(rerouted, sliced, returned)
    return None
