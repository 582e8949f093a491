from typing import Annotated

import typer


def command(
    rule: Annotated[
        str | None, typer.Argument(metavar="RULE", help="A finding's rule. Omit it to list them.")
    ] = None,
) -> None:
    """Show a rule's page: the cause, the evidence, the cost and the fix."""
    from torchmedic.catalog.rules import all_rules, get_rule
    from torchmedic.report.terminal import show
    from torchmedic.report.view import Table, Text, View

    if rule is None:
        rows = [[name, each.summary] for name, each in all_rules().items()]
        show(View("rules", "torchmedic explain RULE shows a rule's page.", [Table("", [], rows)]))
        return
    found = get_rule(rule)
    paragraphs = [" ".join(text.split()) for text in found.page.split("\n\n")[1:]]
    show(View(found.name, found.summary, [Text("", [text]) for text in paragraphs]))
