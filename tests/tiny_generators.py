"""Small seeded models that generate, saved as Hugging Face folders, with data for them."""

import csv

import numpy as np
import soundfile
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<end>", "<start>", *(f"w{number}" for number in range(296))]
MARKS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "vocab_size": len(WORDS)}
DECODER = {
    "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1,
}  # fmt: skip
PAIR = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.25,
    "decoder_start_token_id": 2,
}  # fmt: skip
SIZES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    | {"decoder_start_token_id": 0, "tie_word_embeddings": False},
    "bart": PAIR | {"max_position_embeddings": 64},
    "whisper": PAIR
    | {"max_source_positions": 50, "max_target_positions": 64, "num_mel_bins": 16}
    | {"suppress_tokens": None, "begin_suppress_tokens": None},
}
LANGUAGES = {"<|en|>": 290, "<|de|>": 291}
SPEECH = {
    "is_multilingual": True, "lang_to_id": LANGUAGES, "no_timestamps_token_id": 298,
    "task_to_id": {"transcribe": 292, "translate": 293}, "begin_suppress_tokens": [1],
    "forced_decoder_ids": [[1, None], [2, 292]], "suppress_tokens": [*range(290, 299)],
}  # fmt: skip


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = dict(zip(("pad_token", "eos_token", "bos_token"), WORDS, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **marks)


def generator(kind, sizes=None, **settings):
    """Many tokens end an answer, so that those of random weights have mixed lengths."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **MARKS | SIZES.get(kind, DECODER) | (sizes or {}))
    if kind == "whisper":
        loader, settings = hf.AutoModelForSpeechSeq2Seq, SPEECH | settings
    else:
        loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    model = loader.from_config(config).eval()
    start = getattr(config, "decoder_start_token_id", None)
    model.generation_config = hf.GenerationConfig(
        **{"eos_token_id": [1, *range(10, 30)], "decoder_start_token_id": start, "pad_token_id": 0}
        | settings
    )
    return model


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if model.config.model_type == "whisper":
        hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained(folder)
    return f"hf:{folder}"


def prompts(count=8, longest=12):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS[30:], random.integers(1, longest))) for _ in range(count)]


def write_table(file, **columns):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([columns, *zip(*columns.values(), strict=True)])
    return str(file)


def write_sounds(folder, seconds=(0.3, 0.5, 0.9, 0.7, 2.4)):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for number, length in enumerate(seconds):
        times = np.arange(int(16_000 * length)) / 16_000
        tones = sum(np.sin(random.uniform(300, 30_000) * times) for _ in range(3)) / 4
        soundfile.write(folder / f"{number}.wav", tones, 16_000)
    return str(folder)
