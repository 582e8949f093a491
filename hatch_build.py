"""Compiles the native kernels into the wheel.

For this machine, a wheel is made without them where that fails. With MANYLINUX_MACHINE, as
`make wheels` sets it, the wheel is for any Linux of that CPU, and must have every kernel.
"""

import os
import platform
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "torchmedic/kernels/native"
MACHINE = os.environ.get("MANYLINUX_MACHINE")
# The oldest that torch's own wheels run on.
GLIBC = "2.28"


class NativeKernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return ["ziglang>=0.14"] if MACHINE else []

    def initialize(self, version: str, build_data: dict) -> None:
        # Importing the package would need its dependencies, which are not installed yet.
        build = SimpleNamespace(**runpy.run_path(str(Path(self.root, "src", PACKAGE, "build.py"))))
        # A new folder, so that no library that lies in the checkout gets into the wheel.
        self.scratch = tempfile.TemporaryDirectory()
        folder = Path(self.scratch.name)
        try:
            if version == "editable":
                build.build()
            else:
                # The libraries use no Python headers, so one wheel serves every Python.
                build_data["tag"] = f"py3-none-{self.compile(build, folder)}"
                build_data["pure_python"] = False
        except build.BuildError as error:
            if MACHINE:
                raise
            self.app.display_warning(f"the native kernels were not built: {error}")
            for path in folder.iterdir():
                path.unlink()
            (folder / build.FAILURE_FILE.name).write_text(str(error), encoding="utf-8")
        if version != "editable":
            build_data["force_include"][str(folder)] = f"{PACKAGE}/lib"

    def compile(self, build: SimpleNamespace, folder: Path) -> str:
        """Returns the wheel's platform tag."""
        compiler, linker, tag = build.default_compiler(), [], sysconfig.get_platform()
        if MACHINE:
            # The kernels are tuned for GCC. Zig only links them, since it can aim at an old glibc.
            compiler, tag = [f"{MACHINE}-linux-gnu-gcc"], f"manylinux_{GLIBC}_{MACHINE}"
            target = f"{MACHINE}-linux-gnu.{GLIBC}"
            linker = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-Wl,-z,defs", "-s"]
        for instructions in build.instruction_sets_of(MACHINE or platform.machine()):
            path = folder / build.library_path(instructions).name
            for name, error in build.compile_library(compiler, instructions, path, linker).items():
                if MACHINE:
                    raise error
                self.app.display_warning(f"{name} is left out: {error}")
        return tag.replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self.scratch.cleanup()
