from support.skips import summarise_skips


def test_skips_are_counted_by_reason_in_a_few_lines():
    imports = [f"could not import '{name}': No module" for name in ("torch", "peft.a", "torch")]
    lines = summarise_skips([*imports, "no hub", "no hub", *(f"reason {n}" for n in range(50))])
    assert lines[:2] == ["    3  optional packages are not installed: peft, torch", "    2  no hub"]
    assert lines[8:] == ["   44  other reasons"]
