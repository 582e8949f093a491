"""A lossy recipe scores less on these inputs than its --min-score allows.

A score is earned on certain data. Longer texts, another language or another camera may bring
outliers that the narrow layers did not meet before.

Evidence: `torchmedic check --recipe` runs your model and the recipe on each real input, and
compares them by the recipe's metric. The mean decides. The report also gives its interval and the
worst sample.

Fix: run `torchmedic doctor` with the same --metric and --min-score on data that includes these
inputs. It then keeps more layers in a wider type.
"""
