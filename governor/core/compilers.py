"""Recognising a compiler by its name."""

import re

COMPILER = re.compile(
    r"([\w.]+-){0,4}"  # a target triplet
    r"(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|c89|c99|tcc|icc|icpc|icx|icpx|nvcc"
    r"|gfortran|flang|flang-new|f77|f95|ifort|ifx|rustc)"
    r"(-?\d+(\.\d+)*)?(-posix|-win32)?"
)
