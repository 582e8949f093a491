"""Checkpoints as bytes: where each tensor lies in its file, and what its bits hold.

No tensor is built, so a file of any size needs little memory, and a copy can differ from its
original in nothing but the values that were meant.
"""
