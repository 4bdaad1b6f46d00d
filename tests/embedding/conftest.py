import functools
import json

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.support import checkpoints, vocabularies

TEXTS = [
    "def area(width, height):\n    return width * height\n",
    "x",
    "  Héllo, 世界! \n",
    *(vocabularies.SAMPLE[:length] for length in (20, 24, 60, 64, 120)),
]
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}


def build_encoder(folder, model_type="bert", kind=transformers.AutoModel, **settings):
    """A tiny random encoder in transformers' layout, which wraps one text or two as BERT or as RoBERTa does."""
    tokenizer = vocabularies.byte_level(["<pad>", "<s>", "</s>"])
    pair = "<s> $A </s> $B:1 </s>:1" if model_type == "bert" else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 2), ("</s>", 3)])
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", model_input_names=names
    )
    wrapped.save_pretrained(folder)
    settings = {"vocab_size": len(wrapped), "pad_token_id": 1, "max_position_embeddings": 96, **SIZES, **settings}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    return folder


def build_embedder(folder, model_type="bert", pooling="mean", after=(), settings=None, **options):
    """sentence-transformers itself writes the files."""
    encoder = modules.Transformer(str(build_encoder(folder / "bare", model_type, **settings or {})), max_seq_length=90)
    parts = [encoder, modules.Pooling(32, pooling), *after]
    SentenceTransformer(modules=parts, device="cpu", **options).save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


def build_cross_encoder(folder, model_type="bert", **settings):
    return build_encoder(folder, model_type, transformers.AutoModelForSequenceClassification, num_labels=1, **settings)


def build_qwen_embedder(folder):
    """As Qwen3-Embedding-8B is published: untied but without a head, with an end token and the older files."""
    tokenizer = vocabularies.byte_level(vocabularies.QWEN)
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    checkpoints.build("qwen3", folder, tokenizer, tie_word_embeddings=False)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in parts.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true}')
    return folder


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """It does not normalise."""
    return build_embedder(tmp_path_factory.mktemp("embedding"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return build_cross_encoder(tmp_path_factory.mktemp("embedding") / "reranker")


@functools.cache
def oracle(name):
    return SentenceTransformer(str(name), device="cpu")
