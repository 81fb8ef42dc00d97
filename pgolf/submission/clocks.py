"""The challenge's two clocks, each by the letter of its rules and by the custom of accepted records."""

from dataclasses import dataclass
from typing import Any

from pgolf.settings import NonNegative, Settings


@dataclass(frozen=True)
class Clocks(Settings):
    training_strict: NonNegative
    training_customary: NonNegative
    evaluation_strict: NonNegative
    evaluation_customary: NonNegative

    @classmethod
    def of(cls, result: dict[str, Any], calibrates_on_training_text: bool) -> "Clocks":
        """The scores of earlier stages are for comparison only, and are on no clock."""
        steps, calibration = result["train_seconds"], result["calibration_seconds"]
        stages = result["stages"]
        scoring = sum(stage["score_seconds"] for stage in stages[-2 if stages[-1]["name"] == "blend" else -1 :])
        return cls(
            training_strict=result["warmup_seconds"] + steps + calibration + result["packing_seconds"],
            training_customary=steps + (calibration if calibrates_on_training_text else 0),
            evaluation_strict=result["decoding_seconds"] + (result.get("score_warmup_seconds") or 0) + scoring,
            evaluation_customary=scoring,
        )
