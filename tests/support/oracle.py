"""transformers as the judge of what a checkpoint computes."""

import pytest

from support.checkpoints import hf_arrays, hf_config


def transformers_model(checkpoint):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**hf_config(checkpoint.config), attn_implementation="eager")
    model = transformers.LlamaForCausalLM(config)
    state = {name: torch.tensor(values) for name, values in hf_arrays(checkpoint).items()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model.load_state_dict(state)
    return model.eval()


def transformers_logits(checkpoint, tokens):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return transformers_model(checkpoint)(torch.tensor([tokens])).logits[0].numpy()
