"""The rows of the table, with default and with other arguments, as the tests call them."""

from dataclasses import dataclass

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.pointwise.catalog import TABLE


@dataclass(frozen=True)
class Variant:
    """An activation and its arguments."""

    name: str
    arguments: tuple[float, ...]

    def __str__(self):
        return "_".join(map(str, (self.name, *self.arguments)))

    @property
    def entry(self):
        return TABLE[self.name]

    @property
    def given(self):
        """What to pass as `activation=`: the name, unless the function has no default arguments."""
        return self.layer() if self.name == "threshold" else self.name

    def __call__(self, x, **options):
        if self.name == "prelu":
            return AF.prelu(x, x.new_full((1,), *self.arguments))
        if self.name == "gelu_tanh":
            return AF.gelu(x, approximate="tanh")
        return getattr(AF, self.name)(x, *self.arguments, **options)

    def stock(self, x):
        return self.entry.stock(x, *self.arguments)

    def layer(self, namespace=ac, **options):
        if self.name == "gelu_tanh":
            options["approximate"] = "tanh"
        options.update(zip(self.entry.defaults, self.arguments, strict=True))
        return getattr(namespace, self.entry.layer)(**options)


DEFAULTS = [Variant(name, tuple(entry.defaults.values())) for name, entry in TABLE.items()]
BY_NAME = {variant.name: variant for variant in DEFAULTS}
VARIANTS = [
    *DEFAULTS,
    Variant("leaky_relu", (0.0,)),
    Variant("leaky_relu", (-1.5,)),
    Variant("prelu", (-0.5,)),
    Variant("elu", (0.3,)),
    Variant("elu", (-2.0,)),
    Variant("swish", (0.5,)),
    Variant("swish", (-3.0,)),
    Variant("swish", (0.0,)),
    Variant("hardtanh", (0.25, 2.5)),
    Variant("softplus", (3.0, 6.0)),
    Variant("softplus", (-0.5, 20.0)),
    Variant("softplus", (1.0, 1000.0)),
    Variant("celu", (0.7,)),
    Variant("celu", (3.0,)),
    Variant("threshold", (-1.0, 2.5)),
    Variant("softshrink", (2.0,)),
]
FUSABLE = [variant for variant in DEFAULTS if not variant.entry.learned]
IN_PLACE = [variant for variant in VARIANTS if variant.entry.inplace]
