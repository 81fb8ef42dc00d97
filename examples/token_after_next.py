"""An auxiliary loss: each position also predicts the token after next. Its projection is not packed."""

from dataclasses import dataclass

from torch import Tensor, nn

from pgolf.components import Architecture, LanguageModel, NonNegative, Objective, rms_norm


@dataclass(frozen=True)
class TokenAfterNext(Objective):
    weight: NonNegative

    def build(self, architecture: Architecture) -> nn.Module:
        return TwoTokenLoss(architecture.width, self.weight)


class TwoTokenLoss(nn.Module):
    def __init__(self, width: int, share: float) -> None:
        super().__init__()
        self.share = share
        self.project = nn.Linear(width, width, bias=False)

    def forward(self, model: LanguageModel, hidden: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        ahead = rms_norm(self.project(hidden[:, :-1]))
        return model.nats(hidden, targets).sum() + self.share * model.nats(ahead, targets[:, 1:]).sum()
