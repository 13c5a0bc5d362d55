"""From a checkpoint to a file that works: `--task generate`, `--task embed`, and inputs that are worked out."""

import json
import wave

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import drypoint
from drypoint import runtime
from drypoint.cli import main
from tests.helpers import assert_same

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "bot", *(f"w{number}" for number in range(58))]
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
SEQ2SEQ = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
PROMPTS = [[9], [7, 30, 12, 12, 41, 8, 20, 33, 6]]


def exported(folder, model, options="", status=0):
    """Saves a checkpoint, and exports it. The file has no machine code: that is built at load, for this CPU only."""
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "user {{ messages[0].content | trim }}{% if add_generation_prompt %} bot{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    model.eval().save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("drypoint.exporting.saving.platforms", lambda *_: [])
        assert main(["export", f"hf:{folder}", "-o", str(folder / "model.dry"), *options.split()]) == status
    return None if status else runtime.load(folder / "model.dry")


def greedy(model, prompt, count, **settings):
    ids = torch.tensor([prompt])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings)
    return found[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A model with grouped heads and a sliding window, its loaded file, and the file's path."""
    torch.manual_seed(0)
    config = transformers.MistralConfig(num_key_value_heads=1, sliding_window=6, initializer_range=0.3, **SIZES)
    model, folder = transformers.MistralForCausalLM(config), tmp_path_factory.mktemp("decoder")
    model.generation_config.eos_token_id = None
    return model, exported(folder, model, "--task generate --max-length 32"), str(folder / "model.dry")


def test_answers_are_transformers_own_and_may_be_read_in_turns(decoder):
    model, loaded, _ = decoder
    turns = zip(*(loaded.generate(np.array(prompt, np.int32), 23) for prompt in PROMPTS), strict=True)
    assert [list(answer) for answer in zip(*turns)] == [greedy(model, prompt, 23) for prompt in PROMPTS]


def test_a_step_touches_only_the_filled_part_of_the_cache(decoder):
    _, loaded, _ = decoder
    cache = [np.full(port.shape, np.nan, np.float32) for port in loaded["decode"].inputs[1:]]
    loaded["prompt"]([[7, 8]], cache)
    assert np.isfinite(loaded["decode"]([[7, 8, 9]], cache, [])).all()
    assert all(np.isfinite(each[:, :, :3]).all() and np.isnan(each[:, :, 3:]).all() for each in cache)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_checkpoints_rules_apply(decoder, monkeypatch, prompt):
    model, loaded, _ = decoder
    plain, base = greedy(model, prompt, 16), json.loads(loaded.extra_files["generation.json"])
    for rules in [
        {"repetition_penalty": 3.0},
        {"encoder_repetition_penalty": 9.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 1, "encoder_repetition_penalty": 2.0},
        {"eos_token_id": [plain[3]]},
        {"eos_token_id": [plain[3]], "min_new_tokens": 4},
        {"eos_token_id": [plain[3]], "min_length": len(prompt) + 4},
        {"bad_words_ids": [plain[1:3], plain[5:6]]},
        {"suppress_tokens": plain[2:4], "begin_suppress_tokens": plain[:1]},
        {"forced_bos_token_id": 5, "forced_eos_token_id": 4, "begin_suppress_tokens": plain[:1]},
    ]:
        settings = base | rules
        settings["end_tokens"] = settings.pop("eos_token_id", [])
        monkeypatch.setattr(runtime.Model, "extra_files", {"generation.json": json.dumps(settings)})
        assert list(loaded.generate(prompt, 16)) == greedy(model, prompt, 16, **rules), rules
    monkeypatch.setattr(runtime.Model, "extra_files", {"generation.json": json.dumps(base | {"max_length": 12})})
    assert list(loaded.generate(prompt)) == plain[: 12 - len(prompt)]


def test_draws_follow_the_filtered_probabilities(decoder):
    model, loaded, _ = decoder
    scores = model(torch.tensor([[9]])).logits[:, -1].detach() / 1.5
    for warper in (transformers.TopKLogitsWarper(6), transformers.TopPLogitsWarper(0.7)):
        scores = warper(None, scores)
    expected = scores[0].softmax(0).numpy()
    draws = [next(loaded.generate([9], temperature=1.5, top_k=6, top_p=0.7, seed=seed)) for seed in range(600)]
    assert set(draws) == set(expected.nonzero()[0])
    assert np.abs(np.bincount(draws, minlength=64) / 600 - expected).max() < 0.06
    first, again, other = (list(loaded.generate([9], 12, temperature=2, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_cache_may_not_overlap_itself(decoder):
    _, loaded, _ = decoder
    block = np.zeros((1, 1, 40, 16), np.float32)
    with pytest.raises(runtime.InputError, match="may not share memory"):
        loaded["prompt"]([[7]], [block[:, :, 8:], block[:, :, :32]])


def test_a_full_cache_and_wrong_arguments_are_errors(decoder):
    _, loaded, _ = decoder
    made = []
    with pytest.raises(runtime.InputError, match=r"cache is full.*32.*--max-length"):
        made.extend(loaded.generate([9] * 30))
    assert len(made) == 2
    for prompt in ([9] * 32, [], [[9]], [0.5], "text"):
        with pytest.raises(runtime.InputError):
            loaded.generate(prompt)
    for name in ("max_new_tokens", "temperature", "top_k", "top_p"):
        with pytest.raises(ValueError, match=name):
            loaded.generate([9], **{name: -1})
    assert list(loaded.generate([9], 0)) == []


def test_the_command_streams_text(decoder, capsys):
    model, _, path = decoder
    for options, prompt, space in (([], [4, 9, 10, 5], ""), (["--raw"], [9, 10], " ")):
        assert main(["generate", path, "w3 w4", "-n", "6", *options]) == 0
        words = [WORDS[token] for token in greedy(model, prompt, 6) if token]
        assert capsys.readouterr().out == space + " ".join(words) + "\n"


def test_quantised_weights_are_stored_once(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=128, n_layer=1, n_head=2, n_positions=16)
    model = transformers.GPT2LMHeadModel(config)
    loaded = exported(tmp_path, model, "--task generate --precision int8 --precision transformer.wpe=float")
    assert len(list(loaded.generate([9, 8], 3))) == 3
    tensors = [x for program in drypoint.load(tmp_path / "model.dry").values() for x in program.state_dict.values()]
    assert sum({x.data_ptr(): x.nbytes for x in tensors}.values()) < 1.5 * model.num_parameters()


def test_an_encoder_decoder_gives_transformers_tokens(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    model.generation_config.update(decoder_start_token_id=0, no_repeat_ngram_size=2, min_length=8)
    loaded = exported(tmp_path, model, "--task generate --max-length 16")
    for prompt in PROMPTS:
        assert list(loaded.generate(prompt, 12)) == greedy(model, prompt, 12)


def test_whisper_takes_samples_and_detects_the_language(tmp_path, capsys):
    torch.manual_seed(0)
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(max_source_positions=50, max_target_positions=24, **special, **SEQ2SEQ)
    model = transformers.WhisperForConditionalGeneration(config)
    speech = {"lang_to_id": {"<|en|>": 60, "<|fr|>": 61}, "no_timestamps_token_id": 63, "suppress_tokens": [0, 2]}
    model.generation_config = transformers.GenerationConfig(
        forced_decoder_ids=[[1, None], [2, 62]], **special, **speech
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(tmp_path)
    loaded = exported(tmp_path, model, "--task generate")
    samples = (np.sin(np.arange(9000) ** 1.3 / 90) * 9000).astype(np.int16)
    features = extractor(samples / 32768, sampling_rate=16000, return_tensors="pt").input_features
    expected = model.generate(features, max_new_tokens=10)[0].tolist()
    assert list(loaded.generate(samples / 32768, 10)) == expected
    with pytest.raises(runtime.InputError, match="cut it into pieces"):
        loaded.generate(np.zeros(16001))
    with wave.open(str(tmp_path / "sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    capsys.readouterr()
    assert main(["generate", str(tmp_path / "model.dry"), str(tmp_path / "sound.wav"), "-n", "10"]) == 0
    assert capsys.readouterr().out.split() == [WORDS[token] for token in expected]


def test_embedding_pools_as_the_checkpoint_says(tmp_path):
    kinds = ("Transformer", "Pooling", "Dense", "Normalize")
    steps = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    dense = {"in_features": 192, "out_features": 9, "bias": False, "activation_function": "torch.nn.Tanh"}
    (tmp_path / "Dense").mkdir()
    (tmp_path / "Dense" / "config.json").write_text(json.dumps(dense))
    weight = torch.randn(9, 192) / 20
    safetensors.torch.save_file({"linear.weight": weight}, tmp_path / "Dense" / "model.safetensors")
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "Pooling").mkdir()
    flags = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    (tmp_path / "Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{flag}": True for flag in flags}))
    model = transformers.BertModel(transformers.BertConfig(**SIZES))
    loaded = exported(tmp_path, model, "--task embed")
    rows = tokenizers.Tokenizer.from_buffer(loaded.extra_files["tokenizer.json"]).encode_batch(["w1 w2 w3", "w4 " * 5])
    vector = loaded([row.ids for row in rows], [row.attention_mask for row in rows])[0]
    x = model(torch.tensor([[7, 8, 9]]))[0][0].detach()
    expected = torch.cat([x[0], x.amax(0), x.mean(0), x.sum(0) / 3**0.5, (x[0] + 2 * x[1] + 3 * x[2]) / 6, x[2]])
    expected = (weight @ expected).tanh()
    assert_same(torch.from_numpy(vector), expected / expected.norm())


def test_the_inputs_of_an_image_model_are_worked_out(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, **SIZES))
    assert [(x.name, x.shape) for x in exported(tmp_path, model).inputs] == [("pixel_values", ("batch", 1, 8, 8))]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("BertModel", "--task generate", "does not generate"),
        ("MambaForCausalLM", "--task generate", "keys and values alone"),
        ("LlamaForCausalLM", "--task generate --max-length 99999", "positions that the model has"),
        ("BertModel", "--max-length 9", "is for --task generate"),
        ("BertModel", "--task embed x=i64[1]", "leave out x"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, kind, options, message):
    kind = getattr(transformers, kind)
    exported(tmp_path, kind(kind.config_class(**SIZES)), options, status=1)
    assert message in capsys.readouterr().err
