"""Reads the source behind a recorded stack. Only names leave here, since a literal may be data."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torchmedic.records.recording import Frame

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)
_NAMESPACES = ("torch", "F", "nn", "np", "numpy", "math")


@functools.lru_cache(maxsize=64)
def _nodes(file: str) -> list[ast.AST]:
    """An outer node comes before those within it. Empty for a file that cannot be read."""
    try:
        return list(ast.walk(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return []


def shown(file: str, line: int) -> str:
    return f"{Path(file).name}:{line}"


def _dotted(node: ast.AST) -> str:
    """`a.b.c`, or as much of its end as consists of names."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _call_at(frame: Frame) -> ast.Call | None:
    end = frame.end_line, frame.end_column
    calls = (node for node in _nodes(frame.file) if isinstance(node, ast.Call))
    # A `for` statement ends where its last call does, and so the start has to fit too.
    around = (call for call in calls if _spans(call, frame.line))
    return next((call for call in around if (call.end_lineno, call.end_col_offset) == end), None)


@functools.lru_cache(maxsize=4096)
def callee(frame: Frame) -> str:
    """The function that the frame is calling, as its source spells it."""
    call = _call_at(frame)
    return _dotted(call.func) if call else ""


def mention(file: str, name: str, after: int = 0) -> str:
    """The first line from `after` on that has this variable or keyword, or else the last one."""
    lines = sorted(
        node.lineno
        for node in _nodes(file)
        if isinstance(node, ast.Name | ast.Attribute | ast.keyword)
        if name in (getattr(node, key, None) for key in ("id", "attr", "arg"))
    )
    return shown(file, next((line for line in lines if line >= after), lines[-1])) if lines else ""


def calls_are_independent(frames: Sequence[Frame]) -> bool:
    """Whether the nearest loop around a call hands nothing from its result to its next round.

    A function on the way out to that loop may do so too, through an attribute or a global.
    """
    for frame in frames:
        around = [node for node in _nodes(frame.file) if _spans(node, frame.line)]
        functions = [node for node in around if isinstance(node, _FUNCTIONS)]
        inside = around[around.index(functions[-1]) :] if functions else around
        loops = [node for node in inside if isinstance(node, _LOOPS + _COMPREHENSIONS)]
        if (call := _call_at(frame)) and (scopes := loops or functions):
            flow = _Flow(call)
            for _ in range(2):
                flow.round(scopes[-1])
            if flow.fed_back or loops:
                return not flow.fed_back
    return False


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _variables(node: ast.AST) -> Iterator[str]:
    """Such as `x` and `self.state`. `self.state.shape` stands for itself, and not for `self`."""
    if (name := _dotted(node)) and not name.startswith("."):
        yield name
    else:
        for child in ast.iter_child_nodes(node):
            yield from _variables(child)


class _Flow:
    """Follows the result of `call` from variable to variable, in the order of the statements."""

    def __init__(self, call: ast.Call) -> None:
        self._call = call
        self._reached: set[str] = set()
        self.fed_back = False

    def round(self, scope: ast.AST) -> None:
        if isinstance(scope, _FUNCTIONS):
            lasting = {n for s in scope.body if isinstance(s, ast.Global) for n in s.names}
            self._reached = {name for name in self._reached if "." in name or name in lasting}
            for statement in scope.body:
                self._follow(statement, False)
        else:
            self._follow(scope, False)

    def _is_reached(self, node: ast.AST) -> bool:
        names = (f"{name}." for name in _variables(node))
        held = any(name.startswith(f"{each}.") for name in names for each in self._reached)
        return held or self._call in ast.walk(node)

    def _store(self, targets: Iterable[ast.AST], reached: bool) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                self._store(target.elts, reached)
            elif reached:
                self._reached.add(next(_variables(target), ""))
            else:
                self._reached.discard(_dotted(target))

    def _follow(self, node: ast.AST, steered: bool) -> None:
        """A statement is `steered` where the result decides whether it runs."""
        if isinstance(node, ast.For | ast.AsyncFor):
            self._store([node.target], self._is_reached(node.iter))
        if isinstance(node, ast.If):
            before, steered = set(self._reached), steered or self._is_reached(node.test)
        for child in ast.iter_child_nodes(node):
            self._follow(child, steered)
        if isinstance(node, ast.If):
            self._reached |= before  # The branch that overwrites a variable may not be taken.
        elif isinstance(node, _ASSIGNMENTS):
            source = node if isinstance(node, ast.AugAssign) else node.value or node
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            self._store(targets, steered or self._is_reached(source))
        elif isinstance(node, ast.Call):
            given = any(map(self._is_reached, [*node.args, *node.keywords]))
            if node is self._call:
                self.fed_back |= given or self._is_reached(node.func)
            elif given and isinstance(node.func, ast.Attribute):
                # `history.append(y)` and `env.step(y)` change their object, unlike `torch.cat(y)`.
                owner = next(_variables(node.func.value), "")
                if owner.partition(".")[0] not in _NAMESPACES:
                    self._reached.add(owner)
