"""Ties a process to the thread that started it."""

import ctypes

_PR_SET_PDEATHSIG = 1
# Looked up now, since a forked child of a program with threads must not load anything.
_prctl = ctypes.CDLL(None).prctl


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
