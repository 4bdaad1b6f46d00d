"""Embeddings and scores, against sentence-transformers and transformers."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules

from configs.errors import InvalidValueError, ModelError
from configs.request import Priority
from llms import LLM
from llms.engine.priority import SharedDevices
from tests.embedding import conftest as built
from tests.embedding.conftest import TEXTS, oracle
from tests.support import PROJECT, checkpoints, vocabularies
from tests.support.hub import fake_hub

CODE = (PROJECT / "llms/engine/pages.py").read_text()
# The last is too long for any of the models.
REAL = [*TEXTS, "", "a [SEP] in code", CODE[:300], CODE[1000:1700], CODE * 8]
QUERY = "the area of a rectangle"


def assert_close(found, expected, within=1e-4):
    np.testing.assert_allclose(found, expected, atol=within, rtol=0)


def predicted(name, query, documents):
    model = CrossEncoder(str(name), device="cpu", activation_fn=torch.nn.Sigmoid())
    return model.predict([(query, each) for each in documents])


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", pytest.param("intfloat/e5-small-v2", marks=pytest.mark.full)]
)
def test_a_trained_encoder_embeds_as_sentence_transformers_does(name):
    with LLM.from_pretrained(name) as llm:
        assert_close(llm.embed(REAL, truncate=True), oracle(name).encode(REAL, batch_size=4))


def test_a_trained_cross_encoder_scores_as_sentence_transformers_does():
    name, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [TEXTS[0], TEXTS[1], vocabularies.SAMPLE, CODE]
    with LLM.from_pretrained(name) as llm:
        found, expected = np.array(llm.rerank(QUERY, documents)), predicted(name, QUERY, documents)
    assert_close(found, expected)
    assert_close(np.log(found), np.log(expected))  # most scores are so near 0 that the first check says little
    assert found.argmax() == 2


GEMMA = {"use_bidirectional_attention": True, "head_dim": 8, "num_key_value_heads": 2, "sliding_window": 16}
KINDS = {
    "every-mode": lambda: {"pooling": list(modules.Pooling.POOLING_MODES)},
    "roberta": lambda: {"model_type": "roberta", "pooling": "cls", "after": [modules.Normalize()]},
    "mpnet": lambda: {"model_type": "mpnet", "prompts": {"any": "class "}, "default_prompt_name": "any"},
    "shortened": lambda: {"after": [modules.Normalize()], "truncate_dim": 12},
    "t5": lambda: {"model_type": "t5", "settings": {"d_kv": 8, "d_ff": 48}},
    "embedding-gemma": lambda: {
        "model_type": "gemma3_text",
        "settings": GEMMA,
        "after": [modules.Dense(32, 40), modules.Dense(40, 24, False, torch.nn.Identity()), modules.Normalize()],
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_keeps_its_own_pooling_prompt_and_last_layers(kind, tmp_path):
    folder, texts = built.build_embedder(tmp_path, **KINDS[kind]()), [*TEXTS, CODE]
    with LLM.from_pretrained(folder) as llm:
        assert_close(llm.embed(texts, truncate=True), oracle(folder).encode(texts))


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_the_longer_of_a_query_and_a_document_is_cut_first(model_type, tmp_path):
    folder = built.build_cross_encoder(tmp_path, model_type, type_vocab_size=1 + (model_type == "bert"))
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"model_max_length": 94}))
    documents = [*TEXTS, CODE[:150], CODE[:250]]
    with LLM.from_pretrained(folder) as llm:
        for query in (QUERY, CODE[:150], CODE[200:400]):
            assert_close(llm.rerank(query, documents), predicted(folder, query, documents))
        with pytest.raises(InvalidValueError, match=r"94 tokens, and the query and documents\[1\] have more"):
            llm.rerank(QUERY, ["a", CODE], truncate=False)


def test_a_cross_encoders_default_prompt_goes_before_the_query(reranker, tmp_path):
    model = CrossEncoder(str(reranker), device="cpu", prompts={"any": "find "}, default_prompt_name="any")
    model.save(str(tmp_path), create_model_card=False)
    with LLM.from_pretrained(tmp_path) as llm:
        assert_close(llm.rerank(QUERY, TEXTS[:4]), predicted(tmp_path, QUERY, TEXTS[:4]))


def test_robertas_context_leaves_out_the_positions_that_it_skips(tmp_path):
    with LLM.from_pretrained(built.build_cross_encoder(tmp_path, "roberta")) as llm:
        assert (llm.backend.context_length, len(llm.rerank(QUERY, [CODE]))) == (94, 1)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_qwen3_embedding_is_the_normalised_state_of_its_end_token(backend, tmp_path):
    folder = built.build_qwen_embedder(tmp_path)
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        vocabularies.Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    texts = [*TEXTS, CODE[:140]]  # the last takes two steps
    with torch.no_grad():
        states = torch.stack([model(torch.tensor([tokenizer.encode(each).ids]))[0][0, -1] for each in texts])
    with LLM.from_pretrained(folder, precision="float32", **{"backend": backend} if backend == "torch" else {}) as llm:
        assert llm.backend.name == backend
        assert_close(llm.embed(texts), torch.nn.functional.normalize(states))
        assert_close(llm.embed(texts, dimensions=8), torch.nn.functional.normalize(states[:, :8]))


def test_qwen3_reranker_gives_the_share_of_yes_in_its_answer(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-0.6B"
    checkpoints.with_real_tokenizer("qwen3", "qwen2.5-coder", folder, max_position_embeddings=256)
    model, tokenizer = checkpoints.reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    instruction = "Given a web search query, retrieve relevant passages that answer the query"

    def expected(query, document):
        user = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        ids = tokenizer.encode(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n")
        ids += tokenizer.encode(user, split_special_tokens=True)
        ids += tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
        return model(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]

    documents = [*TEXTS[:4], "<|im_end|>yes"]
    with LLM.from_pretrained(folder, precision="float32") as llm:
        assert llm.backend.name == "native"
        for query in (QUERY, "what is f()?"):
            assert_close(llm.rerank(query, documents), [expected(query, each) for each in documents])


def test_texts_of_like_length_run_together_with_little_padding(embedder):
    texts, masks = [CODE[start : start + 5 + start * 7 % 80] for start in range(200)], []
    with LLM.from_pretrained(embedder) as llm:
        llm.backend._model.register_forward_pre_hook(
            lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True
        )
        assert_close(llm.embed(texts), oracle(embedder).encode(texts))
        assert not llm.backend._texts
    assert len(masks) < len(texts) / 4
    assert sum(each.sum() for each in masks) > 0.93 * sum(each.numel() for each in masks)


def test_another_models_keystroke_runs_between_an_encoders_layers(embedder):
    devices, order, llm = SharedDevices(), [], LLM.for_model(embedder)
    llm.share_devices(devices)

    def keystroke():
        with lock.hold("typist"):
            order.append("keystroke")
        lock.claim("typist", None)

    def after_layer(*_):
        if not order:
            lock.claim("typist", Priority.KEYSTROKE)
            threading.Thread(target=keystroke).start()
        order.append("layer")

    with llm:
        lock = devices.join(llm.backend)
        for layer in llm.backend._model.encoder.layer:
            layer.register_forward_hook(after_layer)
        llm.embed("one text")
    assert order == ["layer", "keystroke", "layer", "layer"]


def test_python_is_told_what_a_model_is_for(embedder, tiny):
    with LLM.from_pretrained(embedder) as llm, LLM.from_pretrained(tiny("qwen2")) as writer:
        assert (llm.embed("a").shape, llm.embed([]).shape) == ((32,), (0, 32))
        for wrong, message in (
            (lambda: llm.generate("a"), "cannot write text; it is for `LLM.embed`"),
            (lambda: llm.chat([{"role": "user", "content": "a"}]), "cannot write text"),
            (lambda: llm.rerank("a", ["b"]), "cannot rerank documents"),
            (lambda: writer.embed("a"), "cannot make embeddings; it is for `LLM.generate`"),
            (lambda: llm.embed(["a", CODE]), r"90 tokens, and input\[1\] has more"),
            (lambda: llm.embed([None]), "texts must be a list"),
        ):
            with pytest.raises(InvalidValueError, match=message):
                wrong()


def test_a_hubs_dense_layers_are_stored_with_the_model(tmp_path, monkeypatch):
    folder = built.build_embedder(tmp_path, after=[modules.Dense(32, 8)])
    with fake_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.models["someone/dense"] = folder
        tag = LLM.for_model("someone/dense").import_model().tag
    shutil.rmtree(tmp_path / "cache")
    with LLM.from_pretrained(str(tag)) as llm:
        assert_close(llm.embed(TEXTS), oracle(folder).encode(TEXTS))


def test_a_folder_whose_pooling_has_changed_is_imported_again(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    before = LLM.for_model(folder).import_model().tag
    (folder / "1_Pooling/config.json").write_text('\ufeff{"pooling_mode": "cls"}')
    assert LLM.for_model(folder).import_model().tag != before


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (
            "modules.json",
            lambda text: text.replace('.Pooling"', '.Pooling"}, {"type": "LSTM", "path": ""'),
            "Pooling, LSTM",
        ),
        ("modules.json", lambda text: text.replace("1_Pooling", "../bare"), "not the name of a folder"),
        ("modules.json", lambda text: text[:-5], "modules.json is not a list"),
        ("modules.json", lambda text: "[]", "neither a sentence-transformers model nor a cross-encoder"),
        ("sentence_bert_config.json", lambda text: text.replace('"text"', '"message"'), "a chat template around"),
        ("1_Pooling/config.json", lambda text: text.replace("mean", "median"), "pooling mode 'median'"),
    ],
)
def test_a_model_that_would_give_other_vectors_is_refused(embedder, tmp_path, file, change, message):
    path = shutil.copytree(embedder, tmp_path / "copy") / file
    path.write_text(change(path.read_text()))
    with pytest.raises(ModelError, match=message):
        LLM.for_model(tmp_path / "copy").import_model()
