"""Guards notice each change to what they read, also after they have held for a while."""

from torch import nn
from torchmedic.runtime.guards import Guards


def test_only_a_write_to_a_guarded_item_breaks_the_guards():
    layer, guards = nn.Dropout(), Guards()
    before = guards.item(vars(layer), "p")
    # Often enough for Python to specialise the instruction that stores.
    for count in range(100):
        layer.unguarded = count
        assert guards.hold()
        vars(layer)["p"] = 0.25
        assert not guards.hold() and not guards.hold()
        layer.p = before
        assert guards.hold()


def test_an_item_that_is_guarded_later_counts_too():
    settings, guards = {"a": 1}, Guards()
    guards.item(settings, "a")
    assert guards.hold()
    guards.item(settings, "absent")
    assert guards.hold()
    settings["absent"] = None
    assert not guards.hold()


def test_the_order_of_a_dict_is_guarded_with_its_contents():
    layers, guards = {"a": 1, "b": 2}, Guards()
    guards.contents(layers)
    assert guards.hold()
    layers["a"] = layers.pop("a")
    assert not guards.hold()
    layers["b"] = layers.pop("b")
    assert guards.hold()
    layers["c"] = 3
    assert not guards.hold()
