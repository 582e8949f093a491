"""The allow-list: bytecode that can reach the outside world only through the stand-ins."""

import dis
import functools
import itertools
from types import CodeType

# Python 3.11 to 3.14. A function with any other instruction runs as written.
_ALLOWED_PREFIXES = (
    *("LOAD_FAST", "STORE_FAST", "BINARY_", "UNARY_", "BUILD_", "LIST_", "UNPACK_", "CALL"),
    *("POP_JUMP_", "JUMP", "RETURN_", "FORMAT_", "DICT_", "COPY"),
)
_ALLOWED = {
    *("RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "SWAP", "PUSH_NULL"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_ASSERTION_ERROR"),
    *("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "DELETE_FAST"),
    *("MAKE_CELL", "LOAD_CLOSURE", "LOAD_DEREF", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
    *("PRECALL", "KW_NAMES", "COMPARE_OP", "CONTAINS_OP", "TO_BOOL", "CONVERT_VALUE"),
    *("GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER", "YIELD_VALUE", "MAP_ADD"),
    *("RAISE_VARARGS", "RERAISE"),
    # These are harmless in a branch that is not taken, and a stand-in refuses them.
    *("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"),
}
_PLAIN_WORDS = {
    "STORE_GLOBAL": "it assigns to a global",
    "STORE_DEREF": "it assigns to a nonlocal variable",
    "IMPORT_NAME": "it has an import statement",
    "IS_OP": "it compares objects with `is`",
    **dict.fromkeys(
        ("PUSH_EXC_INFO", "BEFORE_WITH", "LOAD_SPECIAL"), "it has a `try` or `with` statement"
    ),
}


@functools.lru_cache(maxsize=1024)
def objection(code: CodeType, outer_variables: tuple[str, ...]) -> str | None:
    """Why `code` cannot be traced. `outer_variables` are those that outlive the call."""
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for before, instruction in itertools.pairwise(instructions):
        name = instruction.opname
        if name == "IS_OP":
            # A stand-in has an identity of its own, but None is never replaced by one.
            allowed = before.opname == "LOAD_CONST" and before.argval is None
            allowed = allowed and not instruction.is_jump_target
        elif name == "STORE_DEREF":
            allowed = instruction.argval not in outer_variables
        else:
            allowed = name in _ALLOWED or name.startswith(_ALLOWED_PREFIXES)
        if not allowed:
            return _PLAIN_WORDS.get(name, f"it uses the instruction {name}")
    inner = (objection(c, outer_variables) for c in code.co_consts if isinstance(c, CodeType))
    return next(filter(None, inner), None)


def unpacked_count(code: CodeType, offset: int) -> int | None:
    """The number of targets, if the instruction at `offset` is an assignment like `a, b = x`."""
    for instruction in dis.get_instructions(code):
        if instruction.offset == offset and instruction.opname == "UNPACK_SEQUENCE":
            return int(instruction.argval)
    return None
