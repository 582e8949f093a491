"""What a report says about `generate`: the speed of its tokens, and whether they stay the same."""

from collections.abc import Mapping

from torchmedic.core.units import digits
from torchmedic.records.run import Result, Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text


def speed_blocks(sides: Mapping[str, Result]) -> list[Block]:
    """Empty unless these results, by their labels, are those of a generating workload."""
    timed = {label: result for label, result in sides.items() if "first_token" in result.metrics}
    if not timed:
        return []
    rows = [
        [
            label,
            phrases.metric(result, "first_token"),
            digits(rate) if (rate := result.value("tokens_per_second")) else "-",
            digits(result.value("tokens") or 0),
        ]
        for label, result in timed.items()
    ]
    blocks: list[Block] = [
        Table("", ["", "first token", "tokens/s after it", "tokens a call"], rows)
    ]
    if len({row[-1] for row in rows}) > 1:
        fair = "Where two texts differ in length, the speed-up is for the original's length."
        blocks.append(Text("", [fair]))
    return blocks


def refused_for_its_text(run: Run) -> str:
    """What the doctor left out because it changed the text of the user's own calls."""
    refused = [result for result in run.results if result.details.get("other_text")]
    if not refused:
        return ""
    return (
        f"{phrases.own_knobs(run, refused[0])} is right within rounding, but was left out "
        "because it changes the text of your calls where two tokens all but tie, as they often do "
        "in bfloat16. --allow lossy accepts that. In a model loaded as float32 it is rare."
    )


def same_tokens(check: Result, subject: str = "The recipe") -> str:
    """Whether the variant of an accuracy `check` writes the original's text."""
    tokens = check.details.get("tokens")
    if not tokens:
        return ""
    calls, differing = tokens["calls"], tokens["calls"] - tokens["same_text"]
    checked = phrases.count(calls, "checked call")
    if not differing:
        return f"{subject} writes the same tokens as the original, in {calls} of {checked}."
    text = f"{subject} writes another text than the original in {differing} of {checked}"
    if not tokens["flipped"]:
        return f"{text}, where rounding tips a draw or a tie between beams or weighted scores."
    return (
        f"{text}: given the original's tokens so far, it picks another next token "
        f"{phrases.count(tokens['flipped'], 'time')} in {tokens['positions']}, where the "
        f"original's choice led by at most {tokens['widest_lead']:.2g} in its logits."
    )
