"""LoRA in PEFT, on transformers' Llama, with fused AdamW."""

from __future__ import annotations

import peft
import torch
from torch.nn import functional

from harness.adapters import Adapters
from harness.bench.peers.transformers_session import load_llama
from harness.bench.steps import CLIP, RATE, WEIGHT_DECAY, TrainingSession
from harness.checkpoint import Checkpoint
from harness.trainer import Tokens
from harness.training.optimizer import BETA1, EPSILON, AdamW


class PeftSession(TrainingSession):
    def __init__(
        self, checkpoint: Checkpoint, adapters: Adapters, compiled: bool, bf16: bool
    ) -> None:
        super().__init__(checkpoint.config)
        base = load_llama(checkpoint, "sdpa").to(torch.bfloat16 if bf16 else torch.float32)
        lora = peft.LoraConfig(
            r=adapters.rank, lora_alpha=adapters.alpha, target_modules="all-linear"
        )
        model = peft.get_peft_model(base, lora)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._model, self._bf16 = torch.compile(model, dynamic=False) if compiled else model, bf16
        betas = BETA1, AdamW.BETA2
        self._optimizer = torch.optim.AdamW(
            self._weights, RATE, betas, EPSILON, WEIGHT_DECAY, fused=True
        )

    def step(self, tokens: Tokens, targets: Tokens) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            logits = self._model(torch.from_numpy(tokens).long(), use_cache=False).logits
        wanted = torch.from_numpy(targets).long().flatten()
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), wanted)
        loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        torch.nn.utils.clip_grad_norm_(self._weights, CLIP, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss.item())
