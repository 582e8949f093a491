"""The same input gives different outputs from one call to the next.

Dropout stays on in a module that is in eval mode, as with `F.dropout(x, p)` or a constant
`dropout_p` in attention. Or the model keeps state, or a kernel reads memory that it never wrote.
Noise that a model draws on purpose is no finding, and neither is a dropout module that you keep in
training mode.

Evidence: two calls from the same seed differ. For dropout: the line that applies it, and the
difference between two seeds.

Fix: pass `training=self.training` to dropout, or a rate of 0 in eval mode. Reset any state between
requests. If it happens only under a knob, the kernel is at fault: leave that knob off.
"""
