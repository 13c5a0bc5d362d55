"""The examples that run without torch, on small models with random weights."""

import json
import threading
import urllib.error
import urllib.request

import pytest
import tokenizers
import torch
import transformers

from examples import embeddings_export, embeddings_serve, generate_export, generate_run, recurrent_decoder
from tests.helpers import assert_same

WORDS = "[PAD] [UNK] an example . another one , which is longer cat sat".split()
SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Saves a model beside a tokenizer, and gives the folder's name."""
    monkeypatch.setattr("drypoint.exporting.saving.platforms", lambda *_: [])  # built at load, for this CPU only
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    def save(model):
        transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]").save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


def test_embeddings_are_served(checkpoint, tmp_path):
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **SIZES)).eval()
    embeddings_export.export(checkpoint(model), tmp_path / "out", max_length=16)
    sentences = ["cat", "one cat sat", "cat " * 40]
    with embeddings_serve.make_server(embeddings_serve.Embedder(tmp_path / "out"), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        direct, url = urllib.request.build_opener(urllib.request.ProxyHandler({})), "http://{}:{}"
        url = url.format(*server.server_address)
        vectors = json.load(direct.open(url, json.dumps(sentences).encode()))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            direct.open(url, b'{"text": 1}')
        server.shutdown()
    for sentence, vector in zip(sentences, vectors, strict=True):
        ids = torch.tensor([[WORDS.index(word) for word in sentence.split()[:16]]])
        assert_same(torch.tensor(vector), embeddings_export.Embedder(model)(ids, torch.ones_like(ids))[0].detach())


def test_text_is_generated_as_transformers_generates_it(checkpoint, tmp_path):
    config = transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=1, initializer_range=0.5, **SIZES)
    model = transformers.LlamaForCausalLM(config).eval()
    generate_export.export(checkpoint(model), tmp_path / "out", capacity=24)
    loaded = generate_run.runtime.load(tmp_path / "out" / "model.dry")
    for prompt in ([3, 4, 5, 6, 7], [9]):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=15, do_sample=False, eos_token_id=None)
        assert prompt + list(generate_run.generate(loaded, prompt, 15)) == expected[0].tolist()
    with pytest.raises(IndexError):
        list(generate_run.generate(loaded, [9], 25))


def test_a_recurrent_decoder_ships_with_its_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("drypoint.exporting.saving.platforms", lambda *_: [])
    model, shipped = recurrent_decoder.main([str(tmp_path / "reverser.dry"), "--steps", "30"])
    for digits in map(torch.tensor, ([7], [1, 2, 3, 4], [5] * 40)):
        assert shipped(digits.numpy()).tolist() == model(digits).tolist()
