"""Prompts are encoded, and answers decoded, as the model's tokenizer does in transformers."""

import contextlib
import io
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
import tiny_generators as tiny
import transformers
from looping import greedy_texts
from tokenizers import Tokenizer, decoders, models, processors

from trtforge.compiler.graph.session import SessionBackend
from trtforge.core.config.data import Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.sources.export import export
from trtforge.ingest.sources.hf_tokenizers import generation_rules
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.runtime.drivers.loop.driver import loop_parts
from trtforge.runtime.drivers.loop.generator import Generator, HostSteps
from trtforge.runtime.drivers.loop.record import Loop
from trtforge.serve.generating import _pieces
from trtforge.tasks.generation import Generation

PIECES = ["▁do", "▁", "▁n", "'", "▁'", "t", "s", "v", "e", "▁.", ","]


def task_of(tokenizer, folder, rules, **metadata):
    tokenizer.save_pretrained(folder)
    known = {"sizes": [Range.only(16)], "text": rules, "metadata": metadata}
    return Generation(Preprocessing(kind="text", inputs=[], **known), folder)


def prompt_ids(task, text):
    (window,) = task.encode(text, lambda _: None)
    return window.arrays["input_ids"][window.arrays["attention_mask"] > 0].tolist()


def streamed(task, ids):
    model = SimpleNamespace(task=task, contexts=SimpleNamespace(turn=contextlib.nullcontext))
    return list(_pieces(model, [(np.array([each]) for each in ids)]))


def test_a_text_from_a_chat_template_has_its_first_token_once(tmp_path):
    tokenizer = tiny.tokenizer()
    opening = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 2)])
    tokenizer.backend_tokenizer.post_processor = opening
    tokenizer.chat_template = "{{ bos_token }}w1 {{ messages[0].content }} w2"
    chat = [{"role": "user", "content": "w7 w8"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    task = task_of(tokenizer, tmp_path, generation_rules(tokenizer, False))
    assert prompt_ids(task, text) == tokenizer.apply_chat_template(chat)["input_ids"]
    assert prompt_ids(task, "w7") == tokenizer("w7")["input_ids"] == [2, 10]
    older = task_of(tokenizer, tmp_path, None)
    assert prompt_ids(older, text)[:2] == [2, 2]


@pytest.mark.parametrize(("kind", "cleans"), [("Unigram", True), ("Unigram", False), ("BPE", True)])
def test_spaces_are_cleaned_up_as_the_tokenizer_asks_even_in_a_stream(tmp_path, kind, cleans):
    if kind == "BPE":
        own = Tokenizer(models.BPE({piece: at for at, piece in enumerate(PIECES)}, []))
    else:
        own = Tokenizer(models.Unigram([(piece, -1) for piece in PIECES]))
    own.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, clean_up_tokenization_spaces=cleans
    )
    task = task_of(tokenizer, tmp_path, generation_rules(tokenizer, True))
    for tail in itertools.product(range(len(PIECES)), repeat=3):
        for ids in ([0, *tail], [0, 2, *tail]):
            assert "".join(streamed(task, ids)) == task.text_of(ids) == tokenizer.decode(ids)
    assert streamed(task, [0, 0, 0]) == ["do", " do", " do", ""]


def test_marian_translates_as_transformers_does(tmp_path):
    folder, pieces = tmp_path / "model", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.prompts(99)), model_writer=pieces, vocab_size=60, minloglevel=2
    )
    (tmp_path / "both.spm").write_bytes(pieces.getvalue())
    own = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue())
    words = ["</s>", "<unk>", *map(own.id_to_piece, range(3, 60)), "<pad>"]
    (tmp_path / "vocab.json").write_text(json.dumps({word: at for at, word in enumerate(words)}))
    files = (str(tmp_path / name) for name in ("both.spm", "both.spm", "vocab.json"))
    marks = {"pad_token_id": 59, "decoder_start_token_id": 59, "eos_token_id": 0}
    sizes = tiny.PAIR | marks | {"vocab_size": 60, "decoder_vocab_size": 60, "decoder_layers": 1}
    model = tiny.generator("marian", sizes, **marks, bad_words_ids=[[59]], forced_eos_token_id=0)
    for each in (model, transformers.MarianTokenizer(*files)):
        each.save_pretrained(folder)
    shapes = {"prompt": Range.only(16), "output": Range.only(6)}
    exported = export(ExportSettings(source=f"hf:{folder}", shapes=shapes))
    info, loop = exported.info, Loop(**exported.info.driver.options)
    task = task_of(exported.processor, tmp_path / "processor", info.text, **info.metadata)
    parts = loop_parts(loop, (port.name for port in exported.model.graph.input))
    graphs = [SessionBackend(exported.model).load(*each) for each in enumerate(parts)]
    generator, prompts = Generator(loop, HostSteps(loop, graphs)), tiny.prompts(4, 4)
    feeds = [task.encode(prompt, lambda _: None)[0].arrays for prompt in prompts]
    texts = [task.decode([generator.run(feed)], []).text for feed in feeds]
    assert all(texts)
    assert texts == greedy_texts(folder, prompts, 6)
