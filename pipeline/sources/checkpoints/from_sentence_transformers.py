"""Loads a sentence-transformers model. Its pooling, dense layers and normalization are exported with the encoder."""

from __future__ import annotations

import dataclasses

from sentence_transformers import SentenceTransformer

from pipeline.core.errors import InputError
from pipeline.sources.checkpoints.checkpoint import USE_MODULE
from pipeline.sources.checkpoints.from_transformers import LOADING, read_architecture
from pipeline.sources.checkpoints.specs import ExportSpec
from pipeline.sources.checkpoints.text_model import text_model
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel


def load(spec: ExportSpec) -> TorchModel:
    """Loads the folder. The output is `embedding`, as `encode` returns it."""
    folder, name = spec.checkpoint.path, spec.checkpoint.name
    assert folder
    if (folder / "config.json").is_file():
        read_architecture(folder, name)
    model = SentenceTransformer(str(folder), device="cpu", trust_remote_code=False, model_kwargs=dict(LOADING)).eval()
    encoder = getattr(model[0], "auto_model", None)
    if encoder is None or encoder.main_input_name != "input_ids":
        raise InputError(f"'{name}' starts with {type(model[0]).__name__}, which is not a text encoder.", USE_MODULE)
    if prompt := model.prompts.get(model.default_prompt_name or ""):
        raise InputError(
            f"'{name}' puts the prompt '{prompt}' before every text, which the engine's tokenizer would not do.",
            "save it with default_prompt_name=None, and start your texts with the prompt.",
        )
    encoder.config.use_cache = False

    def call(inputs: Tensors) -> Tensors:
        features = model(dict(inputs))
        if spec.token_vectors:
            return {"last_hidden_state": features["token_embeddings"]}
        return {"embedding": features["sentence_embedding"][:, : model.truncate_dim]}

    described = text_model(model, call, encoder, model.tokenizer, model.max_seq_length)
    return dataclasses.replace(described, settings=described.settings | {"verify.task": "embeddings"})
