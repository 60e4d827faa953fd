"""A sentence-embedding model run in this process, from a folder or the Hugging Face hub."""

import asyncio
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download

from agent_reach.model.errors import ReachError
from agent_reach.search.index import Floats
from agent_reach.search.meaning import Embedder

# Small, openly licensed, and trained so that a Chinese sentence lies beside its English translation.
DEFAULT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_TOKENS = 128


class OnnxEmbedder(Embedder):
    def __init__(self, model: str) -> None:
        model = DEFAULT_MODEL if model == "default" else model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The other cores are for calls.
        try:
            weights, vocabulary = (_file(model, name) for name in ("onnx/model.onnx", "tokenizer.json"))
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
        except Exception as error:  # Each of the three libraries has its own.
            message = f"AGENT_REACH_EMBEDDINGS_MODEL: {model} must be a folder or a hub model with onnx/model.onnx"
            raise ReachError("misconfigured", f"{message} and tokenizer.json. Loading it failed: {error}") from None
        self.name = f"{weights} {weights.stat().st_mtime_ns}"
        self._inputs = [one.name for one in self._session.get_inputs()]
        self._output = self._session.get_outputs()[0].name
        self._unknown = {self._tokenizer.token_to_id(token) for token in ("[UNK]", "<unk>")}

    async def embed(self, texts: list[str]) -> Floats:
        return await asyncio.to_thread(lambda: np.stack([self._vector(text) for text in texts]))

    def _vector(self, text: str) -> Floats:
        """One text at a time: on a CPU, padding a batch costs more than batching saves."""
        tokens = self._tokenizer.encode(text, padding=None, truncation=tokenizers.Truncation(_MAX_TOKENS)).ids
        ids = np.array([tokens], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (states,) = self._session.run([self._output], {name: given[name] for name in self._inputs})
        vector = states.reshape(-1, states.shape[-1]).mean(axis=0)
        # To an English model all Chinese looks alike. What it cannot read must not outweigh the words.
        readable = 1 - sum(token in self._unknown for token in tokens) / max(len(tokens) - 2, 1)
        scaled: Floats = vector * (readable**2 / np.linalg.norm(vector))
        return scaled


def _file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
