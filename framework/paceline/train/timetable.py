"""Keeping a schedule on course when a run is resumed on other ranks, where an epoch has other steps."""

import math
from collections.abc import Sequence
from fractions import Fraction


class Timetable:
    """What `run.steps_per_epoch` says before `attach`. Schedulers always count the first run's steps."""

    def __init__(self, first_answers: Sequence[int] = ()) -> None:
        """Those are given only if the first run had another number of ranks."""
        self.answers: list[int] = []
        # The schedule's steps in each of this run's.
        self.pace = Fraction(1)
        self._first_answers = first_answers

    def answer(self, steps: int) -> int:
        if len(self.answers) < len(self._first_answers) and steps:
            first = self._first_answers[len(self.answers)]
            if first > max(self.answers, default=0):
                self.pace = Fraction(first, steps)
            steps = first
        self.answers.append(steps)
        return steps

    def steps_between(self, start: int, end: int) -> int:
        return end - start if self.pace == 1 else math.floor(end * self.pace) - math.floor(start * self.pace)
