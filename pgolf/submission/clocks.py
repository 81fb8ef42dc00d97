"""The challenge's two clocks, each by the letter of its rules and by the custom of accepted records."""

from dataclasses import dataclass

from pgolf.errors import UserError
from pgolf.runs.layout import RESULT
from pgolf.runs.result import Result


@dataclass(frozen=True)
class Clocks:
    training_strict: float
    training_customary: float
    evaluation_strict: float
    evaluation_customary: float

    @classmethod
    def of(cls, result: Result, calibrates_on_training_text: bool) -> "Clocks":
        """The scores of earlier stages are for comparison only, and are on no clock."""
        steps, calibration = _recorded(result.train_seconds), _recorded(result.calibration_seconds)
        on_the_clock = result.stages[-2:] if result.stages[-1].name == "blend" else result.stages[-1:]
        scoring = sum(stage.score_seconds for stage in on_the_clock)
        compiling = _recorded(result.warmup_seconds) + result.calibration_warmup_seconds
        return cls(
            training_strict=compiling + steps + calibration + _recorded(result.packing_seconds),
            training_customary=steps + (calibration if calibrates_on_training_text else 0),
            evaluation_strict=_recorded(result.decoding_seconds) + result.score_warmup_seconds + scoring,
            evaluation_customary=scoring,
        )


def _recorded(seconds: float | None) -> float:
    if seconds is None:
        raise UserError(f"its {RESULT} lacks the seconds of a stage")
    return seconds
