"""From a target to a model, its requests and its variant."""
