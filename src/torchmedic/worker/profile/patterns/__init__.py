"""Patterns in what ran. Each file follows the tensors of one call, from operator to operator."""

from typing import Protocol

from torchmedic.worker.profile.tracing import OperatorCall


class Finder(Protocol):
    def see(self, call: OperatorCall, computes: bool) -> None:
        """An operator ran. It `computes` unless it only gave a view, or memory still unwritten."""
