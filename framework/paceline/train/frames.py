"""Where the user's code is, and what its bytecode is about to do with a loop. In doubt, the answer is no."""

import dis
import inspect
import os
import sys
from types import FrameType

import torch


def calling_line(depth: int) -> str:
    """The file and line that are `depth` calls above the caller."""
    if torch.compiler.is_compiling():
        return "compiled code"
    frame = sys._getframe(depth + 1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def left_by_statement(frame: FrameType | None) -> bool:
    """Whether `break` or `return` dropped the iterator, rather than an exception on its way up.

    A generator is told the same in both cases. But those statements drop it with an instruction that
    cannot raise. Where this cannot tell, the loop is ended by the run's next call instead.
    """
    wrapped = False
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame, wrapped = frame.f_back, True
    if frame is None:
        return False
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    # A wrapper such as islice that has had enough drops it within FOR_ITER.
    return instruction in ("POP_TOP", "POP_ITER") or (instruction == "FOR_ITER" and not wrapped)


def spot_of(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti


def ends_body_of(loop: tuple[int, int] | None, frame: FrameType) -> bool:
    """Whether the call that `frame` is making is the last statement of the `for` at that spot."""
    if loop is None or loop[0] != id(frame):
        return False
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname not in ("EXTENDED_ARG", "NOP")]

    def from_offset(offset: int) -> list[dis.Instruction]:
        return [each for each in code if each.offset >= offset][:2]

    following = from_offset(frame.f_lasti + 1)
    if [each.opname for each in following] != ["POP_TOP", "JUMP_BACKWARD"]:
        return False
    target = from_offset(following[1].argval)[0]
    return (target.opname, target.offset) == ("FOR_ITER", loop[1])
