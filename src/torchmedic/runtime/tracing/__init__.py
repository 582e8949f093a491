"""Turns a `forward` into a graph, where the graph can be shown to mean the same.

The user's function is run once on stand-ins. Its arguments, `self`, its globals and its closure
are all stand-ins, so everything that it reads passes through the tracer and becomes a guard.
A stand-in refuses whatever the graph could not repeat: a store, a branch on a tensor, or a call of
anything but torch's operators and Python that is traced in turn. An allow-list of bytecode closes
the ways around the stand-ins, such as `global`, `import` and `try`.
"""
