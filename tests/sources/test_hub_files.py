from pathlib import Path

import pytest

from harness.errors import CheckpointError, DownloadError
from harness.sources import locate_model


def test_gguf_files_of_one_name_are_downloaded_once_and_kept_apart(hub):
    names = ["acme/one/model.gguf", "acme/two/model.gguf", "acme/two/q8/model.gguf"]
    hub.files |= {name: name.encode() for name in names}
    for name in names * 2:
        assert locate_model(name).weights.read_text() == name
    assert hub.sent == names


def test_a_missing_file_can_be_put_where_the_message_says(hub):
    place = Path("models/acme/one/model.gguf").absolute()
    with pytest.raises(DownloadError, match="404") as caught:
        locate_model("acme/one/model.gguf")
    assert str(place) in str(caught.value)
    place.parent.mkdir(parents=True)
    place.touch()
    assert locate_model("acme/one/model.gguf").weights == place


def test_a_slip_in_a_local_path_is_not_sent_to_the_hub(hub):
    Path("out").mkdir()
    with pytest.raises(CheckpointError, match="no file or folder"):
        locate_model("out/run/model.gguf")
    assert hub.requests == []


def test_a_repository_of_gguf_files_lists_them(hub):
    hub.files["acme/one/model-q8_0.gguf"] = b"GGUF"
    with pytest.raises(CheckpointError, match=r"acme/one/model-q8_0\.gguf"):
        locate_model("acme/one")
