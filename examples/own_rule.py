"""A sync rule of your own: Adam at the centre, as in FedAdam (Reddi et al., 2021).

launch/one_node.sh examples/own_rule.py sync=outer_adam sync.outer_lr=0.03
"""

from torch import Tensor

import paceline
from train_lstm import train


class OuterAdam(paceline.SyncRule):
    state = ("centre", "first", "second")

    outer_lr: float = 0.02

    def update(self, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
        change = mean - state["centre"]
        state["first"].lerp_(change, 0.5)
        state["second"].lerp_(change.square(), 0.01)
        return state["centre"].addcdiv_(state["first"], state["second"].sqrt() + 1e-2, value=self.outer_lr)


if __name__ == "__main__":
    train()
