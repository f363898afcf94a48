"""Counting iterations, so that all ranks agree on when things are due."""


class Clock:
    """`position` is the run's time: the iterations finished by the rank that has done the most.

    It equals `steps` until some rank's stream ends early; that rank then skips ahead.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.position = 0
        self.passes = 0
        self.in_iteration = False
        self._in_pass = False
        self._pass_start = 0

    def begin_pass(self) -> None:
        self.passes += 1
        self._in_pass, self._pass_start = True, self.position

    def begin_iteration(self) -> None:
        self.in_iteration = True

    def end_iteration(self, finished: bool) -> None:
        self.in_iteration = False
        self.steps += finished
        self.position += finished

    def end_pass(self, positions: list[int]) -> None:
        self._in_pass, self.position = False, max(positions)

    def due(self, n: int) -> bool:
        if self._in_pass:
            return self.position > 0 and self.position % n == 0
        return self.position // n > self._pass_start // n
