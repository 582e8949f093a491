"""The same input gives different outputs from one call to the next.

Either the model draws random numbers or keeps state, or a kernel reads memory that it never wrote.
Functional dropout with its default of training=True is a common cause, since eval() does not
reach it.

Evidence: each probe runs twice, and the two outputs are compared.

Fix: pass training=self.training to functional dropout, and reset any state between requests. If it
happens only under a knob, the kernel is at fault: leave that knob off.
"""

from torchmedic.catalog.rules import Rule

RULE = Rule("nondeterministic", __doc__)
