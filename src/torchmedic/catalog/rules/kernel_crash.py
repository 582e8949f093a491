"""A kernel killed its process or hung, under a knob or as the model is.

Each variant runs in a worker of its own, so the run goes on.

Evidence: the signal, or the silence beyond --timeout, and the module that was running.

Fix: the doctor leaves that layer alone or drops the knob. Do not set that knob by hand for this
model on this CPU and this torch. If the model is only slow, give a longer --timeout.
"""
