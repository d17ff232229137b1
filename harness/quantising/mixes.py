"""Which type each matrix gets: llama-quantize's choices, so that files have the usual sizes."""

from __future__ import annotations

from typing import Literal

from harness.checkpoint import Config

Mix = Literal["q4_0", "q4_k_m"]

_NARROW_ROWS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for rows that are no multiple of 256


def type_for(name: str, config: Config, mix: Mix) -> str:
    spec = config.tensor_specs()[name]
    wanted = "Q4_0" if mix == "q4_0" else "Q4_K"
    if spec.role == ("embedding" if config.tied else "classifier"):
        wanted = "Q6_K"
    elif mix == "q4_k_m" and spec.layer is not None and name.endswith((".wv", ".down")):
        layer, eighth = spec.layer, config.n_layers // 8
        if layer < eighth or layer >= 7 * config.n_layers // 8 or (layer - eighth) % 3 == 2:
            wanted = "Q6_K"
    if spec.shape[1] % 32:
        return "F16"
    return _NARROW_ROWS.get(wanted, wanted) if spec.shape[1] % 256 else wanted
