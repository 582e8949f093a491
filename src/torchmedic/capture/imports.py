"""Runs code around the program's own imports. torch reads its settings as it is imported."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportHook:
    """In `sys.meta_path`, it stands in front of the loader that the finders behind it give."""

    def wants(self, name: str) -> bool:
        raise NotImplementedError

    def before(self) -> None:
        pass

    def after(self, succeeded: bool) -> None:
        raise NotImplementedError

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        finders = list(sys.meta_path)
        if self not in finders or not self.wants(name):
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any", hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        succeeded = False
        try:
            self._hook.before()
            self._loader.exec_module(module)
            succeeded = True
        finally:
            self._hook.after(succeeded)

    # `warnings` skips frames of this name, so a module's warning still names the line importing it.
    exec_module.__code__ = exec_module.__code__.replace(co_filename="<frozen importlib._bootstrap>")


class _Waiter(ImportHook):
    def __init__(self, name: str, callback: "Callable[[], None]") -> None:
        self.name, self.callback = name, callback

    def wants(self, name: str) -> bool:
        return name == self.name

    def after(self, succeeded: bool) -> None:
        if succeeded and self in sys.meta_path:
            sys.meta_path.remove(self)
            self.callback()


def after_import(name: str, callback: "Callable[[], None]") -> None:
    """Call `callback` once the module `name` has been imported, or now if it has been."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Waiter(name, callback))
