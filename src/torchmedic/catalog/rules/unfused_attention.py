"""Attention is written out as a product, a softmax and a product.

Each step then writes and reads a matrix of every query by every key. The fused kernel works through
that matrix in blocks that stay in the cache, and never stores it.

Evidence: a product whose result reaches a second product through a softmax, however these are
spelled: @, bmm, einsum, or exp and a division. It fires where they take a tenth of the time. The
fused call is run on the recorded tensors, and the rule stays quiet if that gives another result or
is under 1.3 times as fast. It also stays quiet where the model returns the attention weights.

Cost: the time of the operators from the first product to the second.

Fix: F.scaled_dot_product_attention, with the mask and the scale that the finding gives. For
nn.MultiheadAttention, pass need_weights=False. For a Hugging Face model, load it with
attn_implementation="sdpa" if it has that.
"""

from dataclasses import asdict, replace

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import cost, costs_enough, pays, timed_fix, where

_LEAST_SHARE = 0.1


def check(evidence: Evidence) -> Symptoms:
    seen = evidence.before
    for found in seen.attention:
        if not costs_enough(found.seconds, seen, _LEAST_SHARE):
            continue
        if found.cure and not pays(found.cure):
            continue
        change = found.cure.change if found.cure else "call F.scaled_dot_product_attention"
        if found.builtin:
            change = "pass need_weights=False, so that it calls F.scaled_dot_product_attention"
        fix = f"Fix: {change}. That could not be timed here."
        if found.cure:
            fix = timed_fix(replace(found.cure, change=change), found.seconds, seen)
        message = (
            f"attention {where(found.module, found.line, found.modules)} runs as product, softmax, "
            f"product, and takes {cost(found.seconds, seen)}"
        )
        yield Symptom(found.module, message, asdict(found), found.seconds / seen.seconds, edit=fix)
