"""OpenAI's Embeddings protocol, and reranking as llama-server offers it."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from harness.encoder import EncoderInput
from harness.engine.embedder import Floats
from harness.server.exchange import Body, Exchange, Json
from harness.server.guards import Refusal

MAX_TEXTS = 2048  # in one request, as at OpenAI
COUNT = Meta(min_length=1, max_length=MAX_TEXTS)


class EmbeddingRequest(Struct):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str | None = None


class Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(Struct):
    query: str
    documents: Annotated[list[str | Document], COUNT] | None = None
    texts: Annotated[list[str | Document], COUNT] | None = None  # It asks for TEI's form of reply.
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_text: bool = False
    truncate: bool = False


class _InPasses(Exchange[Body]):
    """Requests take turns pass by pass, so a large one holds up no other, and can be cancelled."""

    async def compute(
        self,
        inputs: Iterator[EncoderInput],
        passes: Callable[[list[EncoderInput]], Iterator[Floats]],
    ) -> tuple[Floats, Json]:
        """Return the results and the usage. Every text is checked before any is computed."""
        tokenised = await self.prepare(lambda: list(inputs))
        n_tokens, n_done, blocks = sum(len(it.tokens) for it in tokenised), 0, []
        next_pass = partial(next, passes(tokenised))
        while n_done < len(tokenised):
            blocks.append(await self.run_pass(next_pass))
            n_done += len(blocks[-1])
        self.service.metrics.count_tokens(n_tokens)
        return np.concatenate(blocks), {"prompt_tokens": n_tokens, "total_tokens": n_tokens}


class Embeddings(_InPasses[EmbeddingRequest]):
    body_type, task = EmbeddingRequest, "embed"

    async def answer(self) -> Json:
        body, embedder = self.body, self.model.embedder
        texts = [body.input] if isinstance(body.input, str) else body.input
        if any(isinstance(text, int | list) for text in texts):
            raise Refusal(
                400,
                "The input holds token ids, and nothing says that they are this model's. Send "
                "text: in LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False).",
                "input",
            )
        if len(texts) > MAX_TEXTS:
            raise Refusal(400, f"The input has over {MAX_TEXTS:,} texts. Send fewer.", "input")
        prompt = embedder.prompt_for(None, body.prompt_name)
        vectors, usage = await self.compute(
            embedder.inputs(texts, prompt, body.truncate),
            partial(embedder.passes, prompt=prompt, dimensions=body.dimensions),
        )
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, body)}
            for index, vector in enumerate(vectors)
        ]
        return {"object": "list", "data": data, "model": self.served.name, "usage": usage}


class Rerank(_InPasses[RerankRequest]):
    body_type, task = RerankRequest, "rerank"

    async def answer(self) -> Any:
        body, reranker = self.body, self.model.reranker
        if not (documents := body.texts or body.documents):
            raise Refusal(400, "The request has no documents. Give a list of texts.", "documents")
        texts = [it if isinstance(it, str) else it.text for it in documents]
        inputs = reranker.inputs(body.query, texts, body.truncate)
        scores, usage = await self.compute(inputs, reranker.passes)
        best = np.argsort(-scores, kind="stable")[: body.top_n].tolist()
        if body.texts:
            return [
                {"index": at, "score": float(scores[at])}
                | ({"text": texts[at]} if body.return_text else {})
                for at in best
            ]
        results = [{"index": at, "relevance_score": float(scores[at])} for at in best]
        return {"model": self.served.name, "object": "list", "usage": usage, "results": results}


def _encoded(vector: Floats, request: EmbeddingRequest) -> Any:
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
