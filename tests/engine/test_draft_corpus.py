"""The shipped corpus, and how its table is built and cached without holding up a reply."""

import gzip
import os
import pickle
import runpy
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

import harness
from harness.engine.speculative import corpus
from harness.engine.speculative.corpus import CORPUS, CorpusTable, ensure_table, table_path
from harness.engine.speculative.costs import PassCost
from harness.engine.speculative.ngram_table import NgramTable
from harness.sources.model_files import ModelFiles
from harness.sources.resolve import demo_folder
from harness.system import background
from harness.tokenizer.bpe import ByteTokenizer
from support.tokenizer_sources import byte_gguf, folder, scored_gguf

LETTERS = ByteTokenizer(bytes(range(128)))


@pytest.fixture
def builds(monkeypatch):
    """The builds that were started. Each runs only when it is called."""
    started = []

    def start(*call):
        function, *arguments = pickle.loads(pickle.dumps(call))
        started.append(lambda: function(*arguments))

    monkeypatch.setattr(background, "start_when_idle", start)
    monkeypatch.setattr(corpus, "POLL_SECONDS", 0)
    return started


@pytest.fixture
def demo(monkeypatch):
    """The demo model with free drafts alone. Its passes take a made-up second."""
    monkeypatch.setattr("harness.model.MIN_SPECULATION_PARAMETERS", 0)
    record = PassCost.record
    monkeypatch.setattr(
        PassCost, "record", lambda cost, rows, _: cost.plain or record(cost, rows, 1)
    )
    with harness.load(demo_folder(), threads=1) as model:
        if not model._speculator:
            pytest.skip("the C backends are not built")
        model._speculator.draft_models = []
        yield model


def reply(model, **settings):
    stream = model.generate(**{"seed": 1, "temperature": 0.5, "max_tokens": 60} | settings)
    return "".join(stream), stream.draft_tokens[1]


def test_the_corpus_is_small_and_shares_no_prompt_with_the_benchmarks():
    script = runpy.run_path(str(CORPUS.with_name("make.py")))
    text = gzip.decompress(CORPUS.read_bytes()).decode()
    assert CORPUS.stat().st_size <= 2_000_000
    assert text.count("\f") + 1 == sum(script["REPLIES"].values())
    asked = [it for name, n in script["REPLIES"].items() for it in script["prompts"](n, name)]
    bench = tomllib.loads(
        Path(harness.__file__).with_name("bench").joinpath("prompts.toml").read_text()
    )
    everything = "\n".join([*asked, text]).lower()
    for prompt in bench["warm_up"], *bench["questions"], *bench["copying"]:
        for paragraph in prompt.lower().split("\n\n"):
            assert paragraph.rstrip(".?:") not in everything


def test_a_replys_end_starts_one_build_and_later_ones_draft_from_its_table(
    demo, story_corpus, builds
):
    reply(demo, max_tokens=1)
    reply(demo, speculate=False)
    assert not builds
    stream = demo.generate(seed=1, temperature=0.5, max_tokens=60)
    while len(stream.tokens) < 40:
        next(stream)
    assert not builds
    list(stream)
    text, without = reply(demo)
    CorpusTable().start_build_if_missing(demo.tokenizer)  # as in another process
    [build] = builds
    build()
    assert [*story_corpus.iterdir()] == [table_path(demo.tokenizer)]
    same_text, with_corpus = reply(demo)
    assert same_text == text
    assert with_corpus > without + 10
    assert len(builds) == 1


def test_nothing_is_learnt_from_the_text_of_another_request(demo, story_corpus):
    ensure_table(demo.tokenizer)
    reply(demo, seed=2)
    assert reply(demo) == reply(demo)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:10],
        lambda data: data[:-3],
        lambda data: data[:-8],
        lambda data: data[:100] + b"\xff" * (len(data) - 100),
    ],
)
def test_a_damaged_table_is_built_again(demo, story_corpus, builds, damage):
    ensure_table(demo.tokenizer)
    path = table_path(demo.tokenizer)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert reply(demo)[0] == reply(demo, speculate=False)[0]
    builds.pop()()
    assert path.read_bytes() == whole


def test_nothing_is_built_if_it_cannot_be_cached(demo, story_corpus, builds):
    story_corpus.write_text("A file is in the folder's way.")
    ensure_table(demo.tokenizer)
    assert reply(demo)[0] == reply(demo, speculate=False)[0]
    assert not builds


@pytest.mark.parametrize(
    ("name", "value"), [("frozen", True), ("executable", "/usr/bin/uwsgi"), ("executable", None)]
)
def test_an_application_that_embeds_python_is_not_started_again(
    story_corpus, builds, monkeypatch, name, value
):
    monkeypatch.setattr(sys, name, value, raising=False)
    CorpusTable().start_build_if_missing(LETTERS)
    assert not builds
    assert not story_corpus.exists()


def test_a_build_that_died_is_started_again_after_a_while(story_corpus, builds):
    table = CorpusTable()
    for _ in range(2):
        table.start_build_if_missing(LETTERS)
    assert len(builds) == 1
    [marker] = story_corpus.iterdir()
    os.utime(marker, (time.time() - corpus.BUILD_SECONDS - 1,) * 2)
    table.start_build_if_missing(LETTERS)
    assert len(builds) == 2


def test_each_tokenizer_and_corpus_has_a_table_of_its_own(story_corpus):
    reordered = ByteTokenizer(LETTERS.alphabet[::-1])
    paths = [*map(table_path, [LETTERS, reordered, ByteTokenizer(bytes(range(129)))])]
    assert table_path(ByteTokenizer(LETTERS.alphabet)) == paths[0]
    corpus.CORPUS.write_bytes(corpus.CORPUS.read_bytes() + gzip.compress(b"\fOne more reply."))
    assert len({*paths, table_path(LETTERS)}) == 4


def test_a_tokenizer_that_cannot_encode_the_corpus_gets_an_empty_table(story_corpus):
    ensure_table(bases := ByteTokenizer(b"ACGT"))
    assert CorpusTable().get(bases).followers([0]) == []


@pytest.mark.parametrize(
    "write", [folder, scored_gguf, lambda path: byte_gguf(path, ["h e"], pre="gpt-2")]
)
def test_every_kind_of_tokenizer_can_be_sent_to_a_build(write, tmp_path, story_corpus, builds):
    tokenizer = ModelFiles(write(tmp_path / "model.gguf")).tokenizer
    CorpusTable().start_build_if_missing(tokenizer)
    builds.pop()()
    assert CorpusTable().get(tokenizer)


@pytest.mark.lengthy
def test_a_build_outlives_the_process_that_started_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    code = """
from harness.engine.speculative.corpus import CorpusTable
from harness.tokenizer.bpe import ByteTokenizer
CorpusTable().start_build_if_missing(ByteTokenizer(bytes(range(128))))
"""
    # The build would run at the lowest priority, for which other tests may leave no time.
    code = "import os; os.sched_setscheduler = os.setpriority = lambda *_: None" + code
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert (done.stderr, [it.suffix for it in tmp_path.iterdir()]) == (b"", [".building"])
    while any(tmp_path.glob("*.building")):
        time.sleep(0.05)
    after_th = NgramTable.open(table_path(LETTERS)).followers(list(b" th"))[-1]
    assert max(after_th, key=lambda follower: follower[1])[0] == ord("e")
