"""Pauses the garbage collector while a large library is imported.

Such an import makes some 400,000 objects that all stay, and the collector walks them many times.
"""

import _thread
import gc

from torchmedic.capture.imports import ImportHook

# Importing these runs none of the program's code, which could notice the pause or need collecting.
_LIBRARIES = ("torch", "torchvision", "transformers", "sentence_transformers", "timm", "diffusers")


class ImportPause(ImportHook):
    def __init__(self) -> None:
        # For each import in progress, whether it paused the collector.
        self._paused: list[bool] = []

    def wants(self, name: str) -> bool:
        return name.partition(".")[0] in _LIBRARIES and _can_pause()

    def before(self) -> None:
        self._paused.append(_can_pause())
        if self._paused[-1]:
            gc.collect(1)  # The program's young garbage must not grow old with the library.
            gc.disable()

    def after(self, succeeded: bool) -> None:
        if self._paused and self._paused.pop():
            if not gc.get_freeze_count():
                # This moves the new objects to the oldest generation without walking them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def _can_pause() -> bool:
    """Another thread would notice, and so would a program that has stopped or watches it."""
    is_automatic = gc.isenabled() and gc.get_threshold()[0] > 0
    return is_automatic and not (_thread._count() or gc.callbacks or gc.get_debug())
