"""The accuracy check of `generate`: the logits of every step, along the original's tokens.

Token ids alone hide small faults, and after one near tie two right models write different texts.
So at each step the model's own logits are noted, and `generate` is handed those of the original.
Whatever it does with them, be it greedy, sampled or a beam search, it then takes the original's
path, while the model fills its own cache.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import difference, floor
from torchmedic.records.protocol.verify import OutputReport, TokenReport
from torchmedic.worker.call import Call
from torchmedic.worker.generation import watching_steps
from torchmedic.worker.repeatable import run_once
from torchmedic.worker.verify.blame import new_fault
from torchmedic.worker.verify.expected import Expected
from torchmedic.worker.verify.verdict import VariantCheck

# For each step, the logits of the next token: [sequence, vocabulary].
Steps = list[Tensor]


@dataclass
class Generated:
    # One row for each sequence in each step.
    logits: Tensor
    # What `generate` returned.
    tokens: Any


def _last_position(logits: Tensor) -> Tensor:
    return logits[:, -1] if logits.dim() == 3 else logits


def _can_compare(steps: Steps) -> bool:
    """Whether there are any, all over one vocabulary. If not, the output alone is compared."""
    return len({step.shape[1] for step in steps}) == 1


def _generated(steps: Steps, returned: Any) -> Any:
    if not _can_compare(steps):
        return returned
    logits = torch.cat(steps)
    return Generated(logits if logits.dtype == torch.float64 else logits.float(), returned)


def recording(call: Call, steps: Steps) -> Call:
    """`call`, made to return a `Generated` and to leave its logits in `steps`."""

    def run(inner: Call, model: nn.Module) -> Any:
        steps.clear()
        with watching_steps(model, lambda logits: steps.append(_last_position(logits).clone())):
            returned = inner.to(model)
        return _generated(steps, returned)

    return call._replace(runner=run)


def teacher_forced(call: Call, original: Steps) -> Call:
    """`call`, made to follow the `original` steps and to return a `Generated`.

    Sampling follows them only under the seed that they were recorded with.
    """

    def run(inner: Call, model: nn.Module) -> Any:
        own: Steps = []

        def force(logits: Tensor) -> Tensor | None:
            step = len(own)
            own.append(_last_position(logits).clone())
            if step >= len(original) or own[step].shape != original[step].shape:
                return None  # It has left the path, which the comparison will show.
            forced = torch.empty(logits.shape, dtype=original[step].dtype).copy_(logits)
            _last_position(forced).copy_(original[step])
            return forced

        with watching_steps(model, force):
            returned = inner.to(model)
        return _generated(own, returned)

    return call._replace(runner=run)


@torch.inference_mode()
def with_tokens(report: OutputReport, check: VariantCheck, expected: Expected) -> OutputReport:
    """Add whether the variant, left to itself, writes the original's text.

    Unless it is lossy, it may write another only where the original all but tied two tokens.
    """
    if report.faults or not _can_compare(expected.steps):
        return report
    model, references, call = check.model, check.references, check.call
    returned = run_once(model, call._replace(runner=None))[1]
    _, *their_output = expected.outputs  # The logits come first.
    theirs = [(path.removeprefix(".tokens"), value) for path, value in their_output]
    apart = difference(returned, theirs)
    logits = torch.cat(expected.steps).float()
    if not (apart.problem or apart.mismatched):
        return replace(report, tokens=TokenReport(same_text=True, positions=len(logits)))

    chosen = run_once(model, call)[0].logits.argmax(1, keepdim=True)
    leads = (logits.amax(1, keepdim=True) - logits.gather(1, chosen)).squeeze(1)
    flipped = int((chosen.squeeze(1) != logits.argmax(1)).sum())
    tokens = TokenReport(False, len(logits), flipped, float(leads.max()), expected.random)
    report = replace(report, tokens=tokens)
    near_tie = floor(references.dtype) * logits.nan_to_num(0, 0, 0).abs().amax(1)
    if check.options.tolerance or check.options.scored or not (leads > near_tie).any():
        return report
    problem = f"it picks another token where the original's had a lead of {leads.max():.2g}"
    whole = replace(report.whole, problem=problem)
    return replace(report, whole=whole, faults=[new_fault(references, "", whole, report.allowed)])
