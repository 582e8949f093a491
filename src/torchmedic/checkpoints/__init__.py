"""The one reader of files of tensors, for `scan`, `--weights` and `--data`.

It says where each tensor lies in its file, and builds none. So a file of any size needs little
memory, and a copy can differ from its original in nothing but the values that were meant.
"""
