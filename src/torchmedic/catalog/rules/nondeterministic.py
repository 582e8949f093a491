"""The same input gives different outputs from one call to the next.

Either the model keeps state, or a kernel reads memory that it never wrote. Dropout and other random
numbers are seeded for each call, and are no finding.

Evidence: each probe runs twice, and the two outputs are compared.

Fix: reset any state between requests. If it happens only under a knob, the kernel is at fault:
leave that knob off.
"""

from torchmedic.catalog.rules import Rule

RULE = Rule("nondeterministic", __doc__)
