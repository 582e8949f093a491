"""Compiles the native kernels into the wheel. Where that fails, the wheel is made without them."""

import runpy
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        # Importing the package would need its dependencies, which are not installed yet.
        build = runpy.run_path(str(Path(self.root, "src/torchmedic/kernels/native/build.py")))
        try:
            files = build["build"]()
        except build["BuildError"] as error:
            self.app.display_warning(f"the native kernels were not built: {error}")
            files = [build["FAILURE_FILE"]]
        else:
            # The libraries use no Python headers, so one wheel serves every Python.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"py3-none-{platform}"
            build_data["pure_python"] = False
        build_data["artifacts"] += [f"/{path.relative_to(self.root).as_posix()}" for path in files]
