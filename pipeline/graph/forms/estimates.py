"""Estimates the time of a kernel from its sizes, to decide which forms are timed first.

The figures are rounded from tiny engines in fp16 on an H100. Only their ratios matter, and timing has the last word.
"""

from __future__ import annotations

from pipeline.graph.forms.sizes import Size, rounded_up, timed

_LAUNCH_US = 2.5
_ELEMENTS_MOVED = 1.2e6  # in a microsecond, like the other rates
_PLAIN_MULTIPLY_ADDS = 3e6
_GROUPED_MULTIPLY_ADDS = 5e7
_REDUCED_TERMS = 1000
_MOST_FAST_TAPS = 32
# By what divides the input channels: a convolution's multiply-adds, and the terms that one of its sums gets through.
_CONVOLUTION_RATES = {64: (4e8, 250), 32: (2e8, 200), 8: (6e7, 160), 1: (1.5e7, 35)}
_PRODUCT_RATES = {8: (4e8, 500), 1: (4e7, 100)}


def copy_us(elements: Size) -> float:
    """Estimates a kernel that reads and writes this many elements."""
    return _LAUNCH_US + 2 * timed(elements) / _ELEMENTS_MOVED


def kernel_us(elements: Size, arithmetic_us: float) -> float:
    """Estimates a kernel that moves this many elements in all while it computes."""
    return _LAUNCH_US + max(timed(elements) / _ELEMENTS_MOVED, arithmetic_us)


def plain_arithmetic_us(multiply_adds: Size) -> float:
    """Estimates arithmetic that uses no tensor cores."""
    return timed(multiply_adds) / _PLAIN_MULTIPLY_ADDS


def convolution_us(multiply_adds: Size, *, inputs: int, outputs: int, taps: int, grouped: bool) -> float:
    """Estimates a convolution's arithmetic, given the channels of one group.

    With few outputs the time is that of one sum, since most of the GPU is idle.
    """
    rate, terms = next(rates for multiple, rates in _CONVOLUTION_RATES.items() if inputs % multiple == 0)
    if grouped:
        used = inputs / rounded_up(inputs, 32) * outputs / rounded_up(outputs, 16)
        rate = _GROUPED_MULTIPLY_ADDS * used if taps <= _MOST_FAST_TAPS else 0
        return timed(multiply_adds) / max(_PLAIN_MULTIPLY_ADDS, rate)
    rate *= outputs / rounded_up(outputs, 64) / (1.2 if outputs % 8 else 1)
    one_sum_us = taps * rounded_up(inputs, 32) / terms * (3 if taps > _MOST_FAST_TAPS and inputs % 8 == 0 else 1)
    return max(timed(multiply_adds) / rate, one_sum_us)


def product_us(multiply_adds: Size, *, inputs: int, outputs: int) -> float:
    """Estimates a matrix product's arithmetic."""
    rate, terms = _PRODUCT_RATES[1 if inputs % 8 or outputs % 8 else 8]
    return max(timed(multiply_adds) / rate * rounded_up(outputs, 64) / outputs, inputs / terms)


def reduction_us(terms: Size) -> float:
    """Estimates one sum of a reduction, which is all that runs where there are few."""
    return timed(terms) / _REDUCED_TERMS
