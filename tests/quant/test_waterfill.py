"""What waterfill does to weights before it rounds them."""

import pytest
import torch

from pgolf.formats import ans
from pgolf.formats.artifact import Artifact
from pgolf.quant.shrinking import Shrinker
from pgolf.quant.waterfill import Filling


def curvature(size):
    """Its eigenvalues fall as a power law, as a model's do."""
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    return basis * torch.arange(1, size + 1) ** -1.5 @ basis.T


@pytest.mark.parametrize("diagonal", [False, True])
def test_shrinking_minimises_the_error_plus_the_price_of_the_weights(diagonal):
    weight, inputs = torch.randn(12, 9) * torch.rand(12, 1) * torch.rand(9), curvature(9)
    outputs = curvature(12).diag().diag() if diagonal else curvature(12)
    shrinker = Shrinker(weight, outputs.diag() if diagonal else outputs, inputs)
    shrunk = shrinker.shrunk(weight, water=1e-3).double()
    pull = outputs @ (weight - shrunk) @ inputs
    assert (pull - 1e-3 * shrunk / shrinker.sizes**2).norm() < 1e-4 * pull.norm()


@pytest.mark.parametrize("water", [0, 1e-3])
def test_rounding_goes_by_the_curvature_of_error_and_bits_together(water):
    outputs, inputs = curvature(12), curvature(9)
    shrinker = Shrinker(torch.randn(12, 9), outputs, inputs)
    alone = torch.kron(outputs.contiguous(), inputs.contiguous())
    together = alone + water * (shrinker.sizes.double().flatten() ** -2).diag()
    fitted = torch.kron(*(factor.contiguous() for factor in shrinker.factors(water)))

    def waste(assumed):
        """The logarithm of the factor by which feedback for this curvature leaves more cost than it must."""
        ratio = torch.linalg.solve(assumed, together)
        return ratio.diag().mean().log() - ratio.logdet() / len(ratio)

    assert waste(fitted) < 0.5 * waste(alone) + 1e-9


@pytest.mark.slow
def test_shrinking_loses_less_in_the_same_bytes():
    weight, outputs, inputs = torch.randn(128, 128), curvature(128), curvature(128)

    def write(encoded):
        return Artifact(ans.encode(encoded["w"].codes), encoded, {})

    def cost(shrinkage):
        statistics = {"w/outputs": outputs, "w/inputs": inputs}
        artifact = Filling.of({"w": weight}, statistics, weight.device, 4650, "max_bytes", shrinkage).fit(write)
        error = torch.from_numpy(artifact.matrices["w"].decode()).double() - weight
        return (outputs @ error @ inputs * error).sum()

    assert cost(0.25) < 0.95 * cost(0)
