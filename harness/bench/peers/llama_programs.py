"""The programs of llama.cpp or ik_llama.cpp, and any running server, as peers."""

from __future__ import annotations

import functools
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from harness.bench.contracts import (
    Guesses,
    Peer,
    Session,
    Subject,
    Timing,
    Unsupported,
    Workload,
)
from harness.bench.peers.files import (
    GgufPeer,
    corpus_as_json,
    corpus_as_ngram_cache,
    gguf_file,
    gguf_with_tokenizer,
)
from harness.bench.programs import (
    START_PROMPT,
    START_TOKENS,
    failure,
    require_success,
    time_start,
)
from harness.bench.workloads import TOP_P, Clients, prompt_for
from harness.checkpoint import Config
from harness.contracts import Precision
from harness.errors import BackendError
from harness.system.terminal import PROGRAM_SUFFIXES

CORPUS, DRAFT = "n-grams of our corpus", "a Q8_0 draft"
# Flags for each kind of speculative decoding: llama.cpp's, then ik_llama.cpp's.
SPECULATION = {
    "n-grams": (
        "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 12",
        "--spec-type ngram-simple:ngram_size_n=4,ngram_size_m=12,n_max=12",
    ),
    "short n-grams": (
        "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
        "--spec-type ngram-simple:ngram_size_n=2,ngram_size_m=3,n_max=3",
    ),
    CORPUS: (
        "--spec-type ngram-cache -lcs corpus.ngrams",
        "--spec-type suffix:n_max=3,p_min=0.3,suffix_min_match_len=2,suffix_max_depth=6,"
        "suffix_corpus=corpus.json",
    ),
    DRAFT: (
        "--spec-type draft-simple --spec-draft-n-max 6",
        "--spec-type draft:n_max=6,p_min=0",
    ),
}
PLAIN = {"flash attention": "-fa on", "plain attention": "-fa off"}
# Flags for the start workload, likewise. ik_llama.cpp repacks only when it is asked to.
STARTS = {
    "its defaults": ("", ""),
    "no warm-up or repacking, a short context": (
        "--no-warmup -c 512 --no-repack -fit off",
        "--no-warmup -c 512",
    ),
}

SHARED_OPTIONS = {"-ctk", "-ctv", "--cache-type-k", "--cache-type-v", "-b", "-ub"}
SERVER_SPELLINGS = {"-fa 1": "-fa on", "-fa 0": "-fa off", "-rtr 1": "-rtr"}


class _LlamaProgram(GgufPeer):
    def __init__(self, name: str, precision: Precision, words: Sequence[str]) -> None:
        self.name, self.precision, self.words = name, precision, words

    @functools.cached_property
    def _options(self) -> set[str]:
        """The options that this build offers."""
        usage = self.run("--help")
        return set((usage.stdout + usage.stderr).replace(",", " ").split())

    @property
    def is_ik(self) -> bool:
        return "--run-time-repack" in self._options

    def server(self) -> list[str] | None:
        """Return the command of the llama-server beside it, if that takes the same options."""
        words = list(self.words)
        at = next(i for i, word in enumerate(words) if Path(word).name.startswith(tuple(PROGRAMS)))
        own = Path(words[at]).resolve()
        suffix = own.suffix if own.suffix in PROGRAM_SUFFIXES else ""
        program = own.with_name("llama-server" + suffix)
        if not program.is_file() or not set(words[at + 1 :: 2]) <= SHARED_OPTIONS:
            return None
        return [*words[:at], str(program), *words[at + 1 :]]

    def greedy_by_server(self, flags: list[str], subject: Subject, count: int) -> list[int] | None:
        """Return the greedy tokens of that server, for a program that prints no token ids."""
        if not (words := self.server()):
            return None
        tokens = [1]
        with suppress(BackendError, OSError):  # a server that cannot answer proves nothing
            server = Server([*words, *flags, "-c", "256", "-np", "1"], subject)
            try:
                # One at a time, since it gives no id for a token that is only part of a character.
                while len(tokens) <= count and (new := server.greedy_after(tokens, 1, cached=True)):
                    tokens += new
            finally:
                server.close()
        return tokens[1:] or None

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run it in our process group, so that it ends when the benchmark's worker is killed."""
        return subprocess.run(
            [*self.words, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )


class LlamaServer(_LlamaProgram):
    kinds = ("generate", "serve")

    def settings(self) -> Sequence[str]:
        ways = list(SPECULATION) if "--spec-type" in self._options else []
        return [*PLAIN, *(way for way in ways if way != DRAFT or self.precision == "float32")]

    def prepare(self, subject: Subject) -> None:
        for precision in (self.precision, "int8"):
            gguf_with_tokenizer(subject, precision)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        context = min(subject.checkpoint.config.seq_len, 1024 + max(it.length for it in workloads))
        slots = workloads[0].batch
        flags = ["-m", str(gguf_with_tokenizer(subject, self.precision))]
        flags += f"-t {threads} -c {context * slots} -np {slots} -ngl 0".split()
        if self.is_ik:
            flags.append("-rtr")
        flags += (PLAIN.get(setting) or SPECULATION[setting][self.is_ik]).split()
        if setting == CORPUS:  # The server runs in the folder that this writes to.
            (corpus_as_json if self.is_ik else corpus_as_ngram_cache)(subject)
        if setting == DRAFT:
            flags += ["-md", str(gguf_with_tokenizer(subject, "int8")), "-td", str(threads)]
        return Server([*self.words, *flags], subject)


class Server(Session):
    """A llama-server process on a free local port."""

    def __init__(self, words: list[str], subject: Subject) -> None:
        self._subject, self._guesses = subject, Guesses(0, 0)
        self._clients: Clients | None = None
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
            process = subprocess.Popen(
                [*words, "--host", "127.0.0.1", "--port", str(self._port)],
                cwd=subject.scratch,  # for any log that it writes
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            self.close = weakref.finalize(self, _end, process)
            while process.poll() is None:  # the benchmark's timeout bounds this
                with suppress(OSError):
                    if self._request("GET", "/health")[0] == 200:
                        return
                time.sleep(0.05)
            log.seek(0)
            if unknown := re.search(r"unknown model architecture: '(\w+)'", said := log.read()):
                raise Unsupported(f"this build does not know the architecture {unknown[1]}")
            require_success(process.returncode or 1, said)

    def greedy(self, count: int) -> list[int]:
        return self.greedy_after([1], count)

    def greedy_after(self, prompt: list[int], count: int, cached: bool = False) -> list[int]:
        """Return greedy token ids, by the one route on which both programs give ids."""
        settings = {"temperature": 0, "logprobs": 1, "cache_prompt": cached}
        [choice] = self._complete("/v1/completions", prompt, count, **settings)["choices"]
        return [each["id"] for each in (choice["logprobs"] or {}).get("content", ())][:count]

    def run(self, workload: Workload) -> Timing:
        if workload.kind == "serve":
            self._clients = self._clients or Clients(f"http://127.0.0.1:{self._port}/v1")
            return self._clients.run(workload)
        subject = self._subject
        prompt = prompt_for(workload, subject.tokenizer(), subject.checkpoint.config)
        sampling = {"temperature": workload.temperature, "seed": workload.seed, "top_p": TOP_P}
        timings = self._complete("/completion", prompt, workload.length, **sampling)["timings"]
        self._guesses = Guesses(timings.get("draft_n", 0), timings.get("draft_n_accepted", 0))
        return Timing(timings["predicted_n"] - 1, timings["predicted_ms"] / 1e3)

    def waits(self) -> list[float]:
        return self._clients.waits() if self._clients else []

    def guesses(self) -> Guesses:
        return self._guesses

    def _complete(self, route: str, prompt: list[int], length: int, **settings: float) -> Any:
        body = {"prompt": prompt, "n_predict": length, "cache_prompt": False, **settings}
        status, text = self._request("POST", route, json.dumps(body))
        if status != 200:
            raise failure(f"answered with status {status}", text)
        return json.loads(text)

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, str]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


class LlamaBench(_LlamaProgram):
    """llama-bench times itself on random tokens, and prints none.

    So the llama-server that was built with it is checked in its place, with the same file and
    settings.
    """

    def settings(self) -> Sequence[str]:
        repack = " -rtr 1" if "-rtr" in self._options else ""
        return [f"-fa 1{repack}", f"-fa 0{repack}"]

    def refuses(self, config: Config, workload: Workload) -> str | None:
        try:
            self.workload_flags(workload)
        except Unsupported as reason:
            return str(reason)
        return super().refuses(config, workload)

    def workload_flags(self, workload: Workload) -> str:
        if workload.kind == "batch":
            raise Unsupported("llama-bench runs one sequence at a time")
        length, depth, decode = workload.length, workload.depth, workload.kind == "decode"
        flags = f"-p 0 -n {length}" if decode else f"-p {length} -n 0"
        if not depth:
            return flags
        if "-d" in self._options:
            return f"{flags} -d {depth}"
        if decode and "-gp" in self._options:
            return f"-p 0 -n 0 -gp {depth},{length}"
        raise Unsupported(f"this llama-bench cannot {workload.kind} at a depth")

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        model = str(gguf_file(subject, self.precision))
        return _Runs(self, ["-m", model, "-t", str(threads), "-ngl", "0"], setting, subject)


class _Runs(Session):
    def __init__(
        self, peer: LlamaBench, arguments: list[str], setting: str, subject: Subject
    ) -> None:
        self._peer, self._arguments = peer, arguments
        self._setting, self._subject = setting, subject

    def greedy(self, count: int) -> list[int] | None:
        setting = self._setting
        for ours, theirs in SERVER_SPELLINGS.items():
            setting = setting.replace(ours, theirs)
        flags = [*self._arguments, *setting.split()]
        return self._peer.greedy_by_server(flags, self._subject, count)

    def run(self, workload: Workload) -> Timing:
        # Two repeats, of which the first is the warm-up: its own may be a single token.
        flags = f"{self._setting} {self._peer.workload_flags(workload)} -r 2 -o json".split()
        done = self._peer.run(*self._arguments, *flags)
        require_success(done.returncode, done.stderr)
        return Timing(workload.length, _last_sample(done.stdout))


class LlamaCompletion(_LlamaProgram):
    """llama-completion, which ik_llama.cpp calls llama-cli. It is checked as llama-bench is."""

    kinds = ("start",)

    def settings(self) -> Sequence[str]:
        return list(STARTS)

    def prepare(self, subject: Subject) -> None:
        gguf_with_tokenizer(subject, self.precision)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        model = str(gguf_with_tokenizer(subject, self.precision))
        flags = ["-m", model, "-t", str(threads), "-ngl", "0"]
        flags += STARTS[setting][self.is_ik].split()
        text = ["-p", START_PROMPT, "-n", str(START_TOKENS), "--temp", "0"]
        return _Starts(self, flags, text if self.is_ik else [*text, "-no-cnv"], subject)


class _Starts(Session):
    def __init__(
        self, peer: LlamaCompletion, flags: list[str], text_flags: list[str], subject: Subject
    ) -> None:
        self._peer, self._flags, self._subject = peer, flags, subject
        self._command = [*peer.words, *flags, *text_flags]

    def greedy(self, count: int) -> list[int] | None:
        return self._peer.greedy_by_server(self._flags, self._subject, count)

    def run(self, workload: Workload) -> Timing:
        return time_start(self._command, self._subject.scratch)


PROGRAMS: dict[str, type[_LlamaProgram]] = {  # by the start of the file's name
    "llama-bench": LlamaBench,
    "llama-server": LlamaServer,
    "llama-completion": LlamaCompletion,
    "llama-cli": LlamaCompletion,
}


class RunningServer(Peer):
    """An OpenAI server at a URL. Its model is unknown, so its output is not checked."""

    kinds = ("serve",)
    features = GgufPeer.features

    def __init__(self, name: str, base_url: str) -> None:
        self.name, self._base_url = name, base_url

    def memory(self, config: Config) -> int:
        return 0

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        return Clients(self._base_url, os.environ.get("HARNESS_PEER_API_KEY"))


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _last_sample(stdout: str) -> float:
    """Return the last sample's seconds. Parse no more: ik_llama.cpp puts notes amid its JSON."""
    _, *reports = stdout.split('"samples_ns":')
    if len(reports) != 1:
        raise failure(f"reported {len(reports)} tests, not one; give each option one value", "")
    samples, _ = json.JSONDecoder().raw_decode(reports[0].lstrip())
    return float(samples[-1]) / 1e9
