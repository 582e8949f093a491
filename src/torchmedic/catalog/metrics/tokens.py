"""The share of next tokens that are the original's, given the original's tokens so far.

A free generation differs for good after its first other token, which says little of how often
that happens. So the variant is made to follow the original's text. A language model that is
called through `forward` is scored at each real position of its input.
"""

from torchmedic.catalog.metrics import Answer, Misfit
from torchmedic.catalog.metrics._classes import TopClass

# BERT has a table of this size too, which would make a binary classifier look like a decoder.
_TOKEN_TYPES = 2


class Tokens(TopClass):
    name = "tokens"
    unit = "token"
    order = 10

    def heads(self, answer: Answer) -> dict[str, int | None]:
        sizes = {getattr(module, "num_embeddings", 0) for module in answer.model.modules()}
        vocabularies = {size for size in sizes if size > _TOKEN_TYPES}
        for path, scores in answer.floats().items():
            is_hidden_state = "hidden" in path or "pooler" in path
            spans_vocabulary = scores.dim() > 1 and scores.shape[-1] in vocabularies
            if answer.generated or (spans_vocabulary and not is_hidden_state):
                return {path: -1}
        raise Misfit("it needs a call of `generate`, or logits over the model's vocabulary")

    def suits(self, answer: Answer) -> bool:
        """A table of positions may be as long as a vector is, by chance."""
        largest = max(getattr(m, "num_embeddings", 0) for m in answer.model.modules())
        widths = [answer.tensors[path].shape[-1] for path in self.heads(answer)]
        return answer.generated or largest in widths
