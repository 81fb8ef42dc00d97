"""The `blend` components: how the model's distribution is adjusted by the text that has been scored."""

from pgolf.scoring.blends.blender import Blender, blended
from pgolf.scoring.blends.interface import Batch, Blend, Memory

__all__ = ["Batch", "Blend", "Blender", "Memory", "blended"]
