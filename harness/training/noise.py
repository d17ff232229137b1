"""Chuck's weight noise: one draw of a 32-bit xorshift generator for each weight.

The generator is linear in the bits of its state, so tables can jump it ahead by any power of
two. That lets NumPy make a tensor's draws by doubling, in place of a loop over the weights.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

States = NDArray[np.uint32]

FIRST_STATE = 2463534242
NEGLIGIBLE = 1e-20  # the amplitude decays for ever; below this it moves no float32 weight


def shake(weights: NDArray[np.float32], amplitude: float, state: int) -> int:
    """Subtract uniform noise in +-amplitude, and return the generator's next state."""
    states = np.array([state], np.uint32)
    powers = range(weights.size.bit_length())
    if amplitude < NEGLIGIBLE:
        for power in powers:
            states = _jump(states, power) if weights.size >> power & 1 else states
        return int(states[0])
    for power in powers:
        states = np.concatenate([states, _jump(states[: weights.size + 1 - len(states)], power)])
    uniform = states[1:].astype(np.float32) * np.float32(2**-31) - np.float32(1)
    weights -= np.float32(amplitude) * uniform.reshape(weights.shape)
    return int(states[-1])


def _jump(states: States, power: int) -> States:
    """Advance each state by 2**power draws."""
    table = _jump_table(power)
    parts = [table[byte].take(states >> 8 * byte & 255) for byte in range(4)]
    return np.asarray(parts[0] ^ parts[1] ^ parts[2] ^ parts[3])


@functools.cache
def _jump_table(power: int) -> States:
    """Where each value of each byte of a state leads: (4, 256)."""
    states = np.arange(256, dtype=np.uint32) << np.array([[0], [8], [16], [24]], np.uint32)
    if power:
        return _jump(_jump(states, power - 1), power - 1)
    states ^= states << 13
    states ^= states >> 17
    states ^= states << 5
    return states
