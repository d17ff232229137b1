import subprocess
import sys
from pathlib import Path

import pytest

from harness.errors import CheckpointError, TokenizerError
from harness.sources import locate_model, locate_tokenizer
from support.checkpoints import write_hf, write_llama2c
from support.vocabularies import write_tokenizer


@pytest.fixture(autouse=True)
def no_request_is_made(hub):
    yield
    assert hub.requests == []


def touch(name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).touch()
    return Path(name)


@pytest.mark.parametrize("name", ["tiny.bin", "tiny", "TINY-v1"])
def test_a_bare_name_is_searched_for_in_order_and_its_hash_is_not_checked(monkeypatch, name):
    monkeypatch.setenv("HARNESS_MODELS", "mes modèles")
    for folder in ("mes modèles", "models", "."):
        path = touch(f"{folder}/tiny.bin")
        assert locate_model(name).weights == path.absolute()


def test_a_folder_without_a_model_does_not_hide_a_catalogue_name():
    Path("tiny").mkdir()
    path = touch("models/tiny.bin")
    assert locate_model("tiny").weights == path.absolute()


def test_an_unknown_name_gets_suggestions():
    with pytest.raises(CheckpointError, match=r"no model named tinny .* Did you mean tiny"):
        locate_model("tinny")


@pytest.mark.parametrize(
    "name", ["out/model.bin", "./tiny.bin", "a/b/c", "runs/frist", "~nobody0/x"]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(name):
    Path("runs/first").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="no file or folder"):
        locate_model(name)


def test_the_tokenizer_beside_the_model_that_fits_is_chosen():
    source = locate_model(touch("out/model.bin"))
    write_tokenizer(Path("tokenizer.bin"), 310)
    write_tokenizer(Path("out/tokenizer.bin"), 300)
    fitting = write_tokenizer(Path("out/tok310.bin"), 310)
    assert locate_tokenizer(source, 310) == fitting.absolute()


def test_a_tokenizer_is_found_in_the_working_folder():
    fitting = write_tokenizer(Path("tokenizer.bin"), 300)
    assert locate_tokenizer(locate_model(touch("out/tiny.bin")), 300) == fitting.absolute()


def test_a_damaged_tokenizer_is_not_quietly_replaced():
    touch("out/tokenizer.bin")
    with pytest.raises(TokenizerError, match=r"out/tokenizer.bin is damaged"):
        locate_tokenizer(locate_model(touch("out/tiny.bin")), 300)


def test_a_hugging_face_model_uses_its_own_folder(model):
    write_hf("llama", model)
    touch("llama/tokenizer.json")
    for name in ("llama", "llama/model.safetensors"):
        assert locate_tokenizer(locate_model(name), 300) == Path("llama").absolute()


def test_a_hugging_face_model_gets_no_default_tokenizer(model):
    with pytest.raises(TokenizerError, match="-z"):
        locate_tokenizer(locate_model(write_hf("llama", model)), 300)


def test_a_missing_tokenizer_is_reported_with_the_places_and_sizes_seen():
    source = locate_model(touch("out/tiny.bin"))
    write_tokenizer(Path("out/tokenizer.bin"), 300)
    with pytest.raises(TokenizerError, match=r"512 tokens.*out, .*models.* has 300 tokens.*-z"):
        locate_tokenizer(source, 512)


def test_a_local_file_imports_nothing_slow(model):
    write_llama2c("model.bin", model)
    write_tokenizer(Path("tokenizer.bin"), 300)
    program = (
        "import sys; from harness import formats, sources; s = sources.locate_model('model.bin');"
        "formats.read_checkpoint(s.weights); sources.locate_tokenizer(s, 300); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "harness.sources" in modules
    assert not {"huggingface_hub", "rich", "safetensors", "tokenizers", "tomllib"} & set(modules)
