"""Small targets on which a careless check passes what is wrong, or fails what is right."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """Runs `function(self, *inputs)` over the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def inside(function, x=None, **parts):
    """The function is the module `1`, between two sound ones."""
    x = torch.randn(4, 16) if x is None else x
    return nn.Sequential(nn.Identity(), Net(function, **parts), nn.Identity()), x


def linear():
    return nn.Sequential(nn.Linear(16, 4)), [torch.randn(2, 16) for _ in range(20)]


def hook_features():
    model = Net(lambda m, x: (m.body(x), m.seen["hidden"])[1], body=nn.Linear(16, 4), seen={})
    model.body.register_forward_hook(lambda _, args, output: model.seen.update(hidden=output))
    model(torch.zeros(4, 16))
    return model, torch.randn(4, 16)


_SEEN = {}


def features_through_a_global():
    """No copy of it works: the hook writes to a dict that only the original shares."""
    model = Net(lambda m, x: (m.body(x), m.seen["hidden"])[1], body=nn.Linear(16, 4), seen=_SEEN)
    model.body.register_forward_hook(lambda _, args, output: _SEEN.update(hidden=output))
    with torch.no_grad():
        model(torch.zeros(4, 16))
    return model, torch.randn(4, 16)


def own_output_buffer():
    return inside(lambda m, x: m.out.copy_(2 * x), out=torch.zeros(4, 16))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)

    def forward(self, ids, attention_mask):
        words = self.embed(ids)
        context = (words * attention_mask[..., None]).mean(1, keepdim=True)
        return {"tags": self.head(words + context)}


def tagger():
    return Tagger(), (torch.randint(1, 50, (3, 12)), torch.ones(3, 12, dtype=torch.int64))


class MaskedAttention(nn.Module):
    """At a masked position float32 absorbs the scores into -1e9, and float64 does not."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x, mask):
        both = mask[:, None, :] * mask[:, :, None]
        return (self.query(x) @ x.mT - 1e9 * (1 - both)).softmax(-1) @ x


def masked_attention():
    mask = (torch.arange(6) < torch.tensor([[6], [4]])).long()
    return MaskedAttention(), (torch.randn(2, 6, 8), mask)


def undeclared_padding_id():
    def pool(m, ids):
        return (m.embed(ids) * ids.ne(7)[..., None]).sum(1)

    return Net(pool, embed=nn.Embedding(50, 8)), torch.randint(8, 50, (3, 12))


def padded_ids():
    def classify(m, ids):
        return m.encoder(m.embed(ids), src_key_padding_mask=ids == 0).mean(1)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    return Net(classify, embed=nn.Embedding(50, 8), encoder=encoder), torch.randint(1, 50, (3, 12))


def conv():
    return nn.Sequential(nn.Conv2d(3, 4, 3))


def squares_only():
    return Net(lambda m, x: x + x.mT)


class Pair(nn.Module):
    def forward(self, image, weights):
        return image * weights


def pair():
    return Pair()


def no_detections():
    def detect(m, x):
        scores = m.score(x).sigmoid()[:, 0]
        keep = scores > 2
        return {"scores": scores[keep], "boxes": x[keep, :4], "size": torch.tensor(x.shape)}

    return Net(detect, score=nn.Linear(16, 1))


def all_background():
    return Net(lambda m, x: (m.score(x) + torch.tensor([1e3, 0])).argmax(1), score=nn.Linear(16, 2))


def label_map():
    return Net(lambda m, x: m.conv(x).argmax(1), conv=nn.Conv2d(3, 5, 3)), torch.randn(1, 3, 9, 9)


def _tied_scores(m, x):
    """Distinct in float64, and mostly equal in float32."""
    return (m.score(x)[:, 0] + 16).sigmoid()


def ranked_boxes():
    def detect(m, x):
        scores, order = _tied_scores(m, x).sort(descending=True)
        return [{"scores": scores, "boxes": x[order, :4], "labels": order % 3}]

    return Net(detect, score=nn.Linear(16, 1)), torch.randn(40, 16)


def top_boxes():
    """Ties decide which boxes are kept, too."""

    def detect(m, x):
        return x[_tied_scores(m, x).topk(5).indices, :4]

    return Net(detect, score=nn.Linear(16, 1)), torch.randn(40, 16)


def _far_away(*shape):
    return 400_000 + 500 * torch.rand(shape)


def distances():
    return inside(lambda m, x: torch.cdist(x, m.sites), _far_away(40, 2), sites=_far_away(30, 2))


def nearest_site():
    def nearest(m, x):
        return torch.cdist(x.float(), m.sites).argmin(1)

    return inside(nearest, _far_away(40, 2), sites=_far_away(30, 2))


def variance():
    def by_moments(m, x):
        return (x.float() ** 2).mean(1) - x.to(torch.float32).mean(1) ** 2

    return inside(by_moments, 1e4 + torch.randn(4, 64))


def variance_in_one_request():
    model, far = variance()
    return model, [torch.randn(4, 64), torch.randn(4, 64), far, torch.randn(4, 64)]


def log_with_epsilon():
    return inside(lambda m, x: (x.relu() + torch.finfo(x.dtype).eps).log())


def quantised():
    """Half of its values lie on a rounding boundary."""
    return inside(lambda m, x: (x * 10).round(), torch.arange(64.0).reshape(4, 16) / 20)


def functional_dropout():
    return inside(lambda m, x: F.dropout(x, 0.1))


def attention_dropout():
    return inside(lambda m, x: F.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.2))


def dropout_made_in_forward():
    return inside(lambda m, x: nn.Dropout(0.3)(x))


def dropout_by_hand():
    return inside(lambda m, x: x * (torch.rand_like(x) > 0.2).to(x.dtype) / 0.8)


def drop_path():
    return inside(lambda m, x: x * x.new_empty(len(x), 1).bernoulli_(0.5).div_(0.5))


def unused_dropout():
    return inside(lambda m, x: (F.dropout(x, 0.5), 2 * x)[1])


def variational():
    return inside(lambda m, x: x + torch.randn_like(x) * x.exp())


def sampling():
    return inside(lambda m, x: x * torch.bernoulli(x.sigmoid()))


class MonteCarloDropout(nn.Dropout):
    def train(self, mode=True):
        return super().train(True)


def monte_carlo():
    return nn.Sequential(nn.Linear(16, 16), MonteCarloDropout()), torch.randn(4, 16)
