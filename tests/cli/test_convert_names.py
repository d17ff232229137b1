import pytest

from support.commands import harness


@pytest.mark.parametrize("claim", ["Q5_K_M", "Q5_0", "IQ2_XXS"])
def test_a_name_that_claims_another_quantisation_needs_a_format(tiny_model, tmp_path, claim):
    path = tmp_path / f"m.{claim}.gguf"
    assert f"says {claim}," in harness("convert", tiny_model, path, status=1).stderr
    assert not path.exists()
    harness("convert", tiny_model, path, "--format", "gguf")


@pytest.mark.parametrize("name", ["faq1_0.gguf", "q3_sales.gguf", "from-q4_0-to-q8_0.gguf"])
def test_other_names_claim_nothing(tiny_model, tmp_path, name):
    harness("convert", tiny_model, tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(b"GGUF")
