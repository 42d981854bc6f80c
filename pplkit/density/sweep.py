"""The compiled loop that runs Markov chain sweeps: arithmetic, random draws and slice steps."""

import math

import numpy as np

from pplkit.density import opcodes as op
from pplkit.density.kernel import ONE, compiled, compute
from pplkit.density.node import Array
from pplkit.density.program import TINY

_STEPPING_LEFT, _STEPPING_RIGHT, _SHRINKING, _GIVING_UP, _DONE = range(5)
# The most widths by which a slice's interval grows.
_MAX_STEPS = 20


@compiled(no_cpython_wrapper=True, _nrt=False)
def _category(m: Array, logits: int, stride: int, count: int, uniform: float) -> float:
    """Draw from log weights, which are overwritten."""
    top, total = -np.inf, 0.0
    for k in range(count):
        if m[logits + k * stride] > top:
            top = m[logits + k * stride]
    for k in range(count):
        gap = m[logits + k * stride] - top
        total += 1.0 if gap == 0 else math.exp(gap) if gap > -37 else 0.0  # below one rounding
        m[logits + k * stride] = total
    chosen = 0.0
    for k in range(count - ONE):
        chosen += m[logits + k * stride] <= uniform * total
    return chosen


@compiled(no_cpython_wrapper=True, _nrt=False)
def _advance(m: Array, s: int, n: int, x: int, logp: float, uniform: float, adapt: bool) -> bool:
    """Move one element's slice step on, given the log density at `m[x]`; true once it is done.

    Stepping out and shrinkage follow Neal (2003), Slice sampling, figures 3 and 5.
    """
    left, right, phase = s + op.LEFT * n, s + op.RIGHT * n, s + op.PHASE * n
    width, origin, inside = m[s], m[s + op.ORIGIN * n], np.inf > logp > m[s + op.LEVEL * n]
    if m[phase] == _STEPPING_LEFT:
        if inside and m[s + op.LEFT_STEPS * n] > 0:
            m[left] -= width
            m[s + op.LEFT_STEPS * n] -= 1
            m[x] = m[left]
        else:
            m[phase], m[x] = _STEPPING_RIGHT, m[right]
        return False
    if m[phase] == _STEPPING_RIGHT:
        if inside and m[s + op.RIGHT_STEPS * n] > 0:
            m[right] += width
            m[s + op.RIGHT_STEPS * n] -= 1
            m[x] = m[right]
            return False
        m[phase] = _SHRINKING
    elif inside or m[phase] == _GIVING_UP:
        if adapt:
            m[s] = 0.9 * width + 0.4 * abs(m[x] - origin)  # settles at four mean jumps
        m[phase] = _DONE
        return True
    else:
        m[left if m[x] < origin else right] = m[x]
    m[x] = m[left] + uniform * (m[right] - m[left])
    if not m[right] - m[left] > 1e-15 * (abs(origin) + width):
        m[phase], m[x] = _GIVING_UP, origin
    return False


@compiled(no_cpython_wrapper=True, _nrt=False)
def _slice(row: Array, ints: Array, m: Array, rng: np.random.Generator, adapt: bool) -> bool:
    """Update the elements of one colour together, then the next; true when all are done."""
    x, n, logp, stride = np.int64(row[1]), np.int64(row[2]), np.int64(row[3]), np.int64(row[4])
    state, colours = np.int64(row[5]), np.int64(row[6])
    in_hand, count = state + op.SLICE_FIELDS * n, np.int64(ints[colours])
    colour, members = np.int64(m[in_hand]), colours + count + 2
    done = True
    if colour:
        for k in range(np.int64(ints[colours + colour]), np.int64(ints[colours + colour + 1])):
            j = np.int64(ints[members + k])
            if m[state + j + op.PHASE * n] != _DONE:
                found = m[logp + j * stride]
                done &= _advance(m, state + j, n, x + j, found, rng.random(), adapt)
    if not done:
        return False
    if colour == count:
        m[in_hand] = 0
        return True
    colour += 1
    m[in_hand] = colour
    for k in range(np.int64(ints[colours + colour]), np.int64(ints[colours + colour + 1])):
        j = np.int64(ints[members + k])
        s, steps = state + j, np.floor(_MAX_STEPS * rng.random())
        m[s + op.ORIGIN * n] = m[x + j]
        m[s + op.LEVEL * n] = m[logp + j * stride] + math.log(1 - rng.random())
        m[x + j] -= m[s] * rng.random()
        m[s + op.LEFT * n], m[s + op.RIGHT * n] = m[x + j], m[x + j] + m[s]
        m[s + op.LEFT_STEPS * n], m[s + op.RIGHT_STEPS * n] = steps, _MAX_STEPS - 1 - steps
        m[s + op.PHASE * n] = _STEPPING_LEFT
    return False


@compiled()
def sweep(
    code: Array,
    ints: Array,
    m: Array,
    rng: np.random.Generator,
    draws: Array,
    place: Array,
    adapt: bool,
) -> bool:
    """Fill the rows of `draws`; false if a CALL must be run first.

    `place` holds the instruction and the row to go on from. Rows may have no columns.
    """
    at, row = place[0], place[1]
    while row < len(draws):
        at = compute(code, ints, m, at)
        kind, out, n, a = np.int64(code[at, 0]), code[at, 1], code[at, 2], code[at, 3]
        if kind == op.NORMAL:
            for i in range(n):
                m[out + i] = rng.standard_normal()
        elif kind == op.GAMMA:
            for i in range(n):
                shape = m[a + i]
                m[out + i] = max(rng.standard_gamma(shape), TINY) if shape > 0 else np.nan
        elif kind == op.CATEGORY:
            for i in range(n):
                m[out + i] = _category(m, a + i, n, code[at, 4], rng.random())
        elif kind == op.SLICE:
            if not _slice(code[at], ints, m, rng, adapt):
                at = np.int64(code[at, 7]) - 1
        elif kind == op.RECORD:
            for i in range(draws.shape[1]):
                draws[row, i] = m[ints[np.int64(a) + i]]
            at, row = -1, row + 1
        else:
            place[0], place[1] = at, row
            return False
        at += 1
    return True
