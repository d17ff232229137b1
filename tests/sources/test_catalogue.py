import hashlib

import pytest

from harness.formats.llama2c import layout
from harness.sources import load_catalogue

CATALOGUE = load_catalogue()


@pytest.mark.parametrize(
    "alias, name",
    [
        ("stories15M.bin", "stories15M"),
        ("stories260k", "stories260K"),
        ("tl-chat.bin", "tl-chat"),
        ("TinyLlama-1.1B-Chat-v1.0", "tinyllama"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m"),
    ],
)
def test_aliases_name_their_model(alias, name):
    assert CATALOGUE.find(alias).name == name


@pytest.mark.parametrize(
    "model", [m for m in CATALOGUE.models if m.tokenizer], ids=lambda m: m.name
)
def test_a_shape_gives_the_published_size(model):
    assert layout(model.config, version=0)[-1].end == model.size


def test_pins_are_those_of_the_real_files(data):
    stories = CATALOGUE.find("stories260K")
    for folder, file in [
        ("stories260K", stories.weights),
        ("stories260K", stories.tokenizer),
        ("llama2_tokenizer", CATALOGUE.default_tokenizers[32000]),
    ]:
        content = (data / folder / file.name).read_bytes()
        assert (file.size, file.sha256) == (len(content), hashlib.sha256(content).hexdigest())
