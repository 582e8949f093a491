"""A large embedding table gets a dense gradient, and a dense optimizer step.

A batch looks up a few rows. Yet the backward pass fills a gradient of the table's whole size, and
the optimizer then updates every row.

Evidence: tables that train with sparse=False, and hold a fifth of the trained weights. Whole steps
on a recorded batch are timed both ways, with an optimizer of the program's class. It fires where
the sparse step is 1.3 times as fast. A table that a linear layer shares cannot be sparse.

Cost: the time in the model's forward and backward passes, and in the optimizer.

Fix: sparse=True, and an optimizer that takes it. Rows that are not in a batch then get no momentum
and no weight decay, so training takes another course: compare the loss.
"""

from torchmedic.catalog.rules import Evidence, Symptoms, place
from torchmedic.catalog.rules._wording import at, costing, paying_cures


def check(evidence: Evidence) -> Symptoms:
    program = evidence.program
    for model, cure in paying_cures(program, "dense-gradients"):
        (table, rows), *others = model.replays.tables.items()
        line, more = model.births.get(table, ""), f", and {len(others)} more" if others else ""
        yield costing(
            program,
            f"training steps update all {rows:,} rows of {place(table)}{at(line)}{more}",
            line,
            model.seconds + model.optimizer_seconds,
            f"use sparse gradients and {cure.change} for it; rows outside a batch then stand still",
            [
                "table = nn.Embedding(..., sparse=True)  # or nn.EmbeddingBag",
                f"table_optimizer = torch.optim.{cure.change}(table.parameters(), lr)",
            ],
            cure=cure,
            model=model.name,
        )
