"""Exporting a model of transformers that generates, and proving it against `generate`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from onnx import ModelProto, TensorProto, helper

from trtforge.compiler.graph.session import SessionBackend
from trtforge.core.batching import DriverRecord
from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import Kind
from trtforge.core.tensors import relative_error
from trtforge.ingest.sources import hf_rules, hf_step, hf_trial_items
from trtforge.ingest.sources import loop_graph as graph
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE
from trtforge.ingest.sources.hf_trial_items import Items
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import SAME_AS_FRAMEWORK, Tensors, to_onnx
from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.driver import LoopDriver, loop_parts
from trtforge.runtime.drivers.loop.generator import Generator, HostSteps
from trtforge.runtime.drivers.loop.record import Loop, following

PROMPT, OUTPUT, SPOKEN_OUTPUT = 384, 128, 224
KINDS: dict[str, Kind] = {names.IDS: "text", "pixel_values": "image"}
"""By a model's main input. Any other is audio."""
TASK_OF_KIND = {"text": "generation", "image": "text-recognition", "audio": "speech-recognition"}
TRIAL_STEPS = 12
TIE = 1e-3
ALIGNMENT = 8
UNFIT = "trtforge takes models that work with transformers' static cache."


def export(
    model: Any, load: Callable[[str], Any], settings: ExportSettings, info: ExportInfo
) -> Exported:
    """One graph, which holds the encoder and the step."""
    model, takes = model.float().eval(), KINDS.get(model.main_input_name, "audio")
    if not hasattr(model, "generation_config"):
        raise TrtforgeError(f"a {type(model).__name__} does not generate.", OWN_CODE)
    has_encoder, rules = model.config.is_encoder_decoder, model.generation_config
    info.notes += hf_rules.make_greedy(rules, has_encoder)
    prompt, output = _sizes(model.config, takes, settings, info)
    if output <= (opening := len(hf_rules.openings(rules))):
        raise TrtforgeError(
            f"shapes: the model opens every answer with {opening} tokens of its own, so an output "
            f"of {output} holds no word.",
            f"Raise it to {opening + 1} or more.",
        )
    info.task, info.processor = TASK_OF_KIND[takes], takes
    if takes == "text":
        items = hf_trial_items.texts(load, prompt, has_encoder, info)
    elif takes == "image":
        items = hf_trial_items.images(load, info)
    else:
        items = hf_trial_items.audio(model, load, info)
    with torch.no_grad(), explained(f"cannot run {type(model).__name__} step by step.", UNFIT):
        loop, hidden = _loop(model, items, 1 if has_encoder else prompt, output)
        trials = [_generated(model, item, loop) for item in items.alone]
        step = hf_step.Step(model, loop, hf_rules.Rules(rules, loop), hidden)
        state = _example(step, items.padded)
        _choose_attention(step, state)
    whole = _exported(step, state, items.padded, settings.opset)
    info.framework_error = _prove(whole, loop, items.padded, trials)
    info.driver = _driver(loop)
    info.metadata |= {"end_tokens": loop.end_tokens, "has_encoder": has_encoder}
    info.metadata["penalises"] = (rules.repetition_penalty or 1) != 1
    return Exported(whole, info, items)


def _sizes(config: Any, takes: Kind, settings: ExportSettings, info: ExportInfo) -> tuple[int, int]:
    """The most tokens in a prompt and in an answer."""
    keys = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    text = (
        getattr(config, "decoder", config)
        if config.is_encoder_decoder
        else config.get_text_config()
    )
    most = next(filter(None, (getattr(text, key, None) for key in keys)), 2**31)
    asked = {key: span.max for key, span in settings.shapes.items()}
    LoopDriver.check_shapes(asked, [names.IDS] if takes == "text" else [])
    if any(span.min < span.max for span in settings.shapes.values()):
        info.notes.append("Only the `max` of `shapes` counts here. Any shorter length is taken.")
    if config.is_encoder_decoder:
        output = asked.get("output", min(SPOKEN_OUTPUT if takes == "audio" else OUTPUT, most - 1))
        prompt = asked.get("prompt", min(PROMPT + OUTPUT, most))
        needed = max(output, prompt)
    else:
        room = most - asked["prompt"] if "prompt" in asked else most // 4
        output = asked.get("output", max(1, min(OUTPUT, room)))
        prompt = asked.get("prompt", max(1, min(PROMPT, most - output)))
        needed = prompt + output
    if needed > most:
        raise TrtforgeError(
            f"shapes: a prompt of {prompt} tokens and an output of {output} need {needed} "
            f"positions, and the model has {most}.",
            "Lower them.",
        )
    info.default_ranges = {"prompt": Range.only(prompt)} if takes == "text" else {}
    return prompt, output


def _loop(model: Any, items: Items, prompt: int, output: int) -> tuple[Loop, tuple[int, ...]]:
    settings, has_encoder = model.generation_config, model.config.is_encoder_decoder
    starts = (
        settings.decoder_start_token_id,
        getattr(model.config, "decoder_start_token_id", None),
    )
    start = next((t for t in (*starts, settings.bos_token_id) if t is not None), None)
    if not has_encoder:
        start = None
    elif start is None:
        raise TrtforgeError(
            "the model names no token for its decoder to start with.",
            "Set decoder_start_token_id in its generation_config.json.",
        )
    given = {name: tensor[:1] for name, tensor in items.padded.items()}
    found = hf_step.first_pass(model, given if has_encoder else items.alone[0], start)
    places = -(-(prompt + output - 1) // ALIGNMENT) * ALIGNMENT

    def shapes(kind: str, cache: Any, length: int | None = None) -> dict[str, tuple[int, ...]]:
        return {
            f"{kind}/{at // 2}/{('keys', 'values')[at % 2]}": (1, s[1], length or s[2], s[3])
            for at, s in enumerate(tensor.shape for tensor in hf_step.tensors_of(cache))
        }

    loop = Loop(
        prompt=prompt,
        output=output,
        places=places,
        vocabulary=found.result.logits.shape[-1],
        start_token=start,
        end_tokens=hf_rules.as_list(settings.eos_token_id),
        caches=shapes("cache", getattr(found.cache, "self_attention_cache", found.cache), places),
        encoded=shapes("encoded", found.cache.cross_attention_cache) if has_encoder else {},
    )
    if not loop.caches:
        raise ValueError("it keeps no keys and values")
    return loop, tuple(found.result.encoder_last_hidden_state.shape[1:]) if has_encoder else ()


@dataclass
class Trial:
    """What transformers generates for an item. A speech model's opening tokens have no logits."""

    tokens: list[int]
    logits: Any
    scores: Any


def _generated(model: Any, item: Tensors, loop: Loop) -> Trial:
    settings = copy.deepcopy(model.generation_config)
    settings.max_new_tokens = max(
        1, min(TRIAL_STEPS, loop.output - len(hf_rules.openings(settings)))
    )
    if settings.max_new_tokens < loop.output:
        settings.forced_eos_token_id = None
    settings.return_dict_in_generate = settings.output_logits = settings.output_scores = True
    settings.cache_implementation, settings.use_cache, own = None, True, model.generation_config
    model.generation_config = settings  # What is unset in an argument is taken from here.
    try:
        found = model.generate(**item)
    finally:
        model.generation_config = own
    skipped = 1 if loop.encoded else item[names.IDS].shape[1]
    logits, scores = (torch.cat(list(each)).numpy() for each in (found.logits, found.scores))
    return Trial(found.sequences[0, skipped:].tolist(), logits, scores)


def _example(step: Any, items: Tensors) -> Tensors:
    """A state in which a step reads three tokens, and gives the logits of two."""
    loop, rows = step.loop, len(next(iter(items.values())))
    torch.manual_seed(0)
    state = {
        names.SLOTS: torch.arange(1, 4),
        names.HISTORY: torch.randint(loop.vocabulary, (rows, loop.places + 1)),
        names.PADS: torch.arange(rows) * (not loop.encoded),
        names.BACK: torch.tensor([1, 0]),
        **{n: torch.randn(rows, *shape[1:]) for n, shape in (loop.caches | loop.encoded).items()},
    }
    if loop.encoded and names.MASK in items:
        state[names.MASK] = items[names.MASK]
    step.inputs = list(state)
    return state


def _choose_attention(step: Any, state: Tensors) -> None:
    """Grouped, if the model has heads that share keys and that changes no result."""
    model, plain = step.wrapped, step(*state.values())[-3]
    if any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules()):
        try:
            model.set_attn_implementation(hf_step.GROUPED)
            if relative_error(step(*state.values())[-3].numpy(), plain.numpy()) < 1e-5:
                return
        except (AttributeError, RuntimeError, TypeError, ValueError):
            pass
        model.set_attn_implementation("eager")


def _exported(step: Any, state: Tensors, items: Tensors, opset: int) -> ModelProto:
    loop, rows = step.loop, {0: "batch"}
    pieces = {"opening/": graph.opening(loop, next(iter(items)), opset)}
    if loop.encoded:
        encoder = hf_step.Encoder(step.wrapped, list(items), loop.start_token).eval()
        axes = dict.fromkeys(items, rows)
        pieces["encoder/"] = to_onnx(encoder, items, axes, opset, list(loop.encoded))
    axes = dict.fromkeys(state, rows) | {names.SLOTS: {0: "slots"}, names.BACK: {0: "wanted"}}
    made = [*map(following, loop.state), names.STEP_LOGITS, names.SCORES, names.CHOICE]
    pieces[""] = to_onnx(step.eval(), state, axes, opset, made)
    for name in (names.SLOTS, names.BACK, names.HISTORY):
        port = next(value for value in pieces[""].graph.input if value.name == name)
        if port.type.tensor_type.shape.dim[0].HasField("dim_value"):
            raise TrtforgeError("the model exports for only one number of tokens or rows.", UNFIT)
    example = {
        names.STEP_LOGITS: torch.zeros(2, 3, loop.vocabulary),
        names.FORCED: torch.zeros(2, 3, dtype=torch.long),
    }
    axes = {name: {0: "batch", 1: "output"} for name in example}
    pieces["summary/"] = to_onnx(
        hf_step.Summary(loop).eval(),
        example,
        axes,
        opset,
        (names.TOKENS, names.LOGITS, names.CHOICES),
    )
    for name, tensor in items.items():
        dims = ["batch", "prompt"] if names.IDS in items else ["batch", *tensor.shape[1:]]
        kind = TensorProto.FLOAT if tensor.is_floating_point() else TensorProto.INT64
        pieces["opening/"].graph.input.append(helper.make_tensor_value_info(name, kind, dims))
    forced = helper.make_tensor_value_info(names.FORCED, TensorProto.INT64, ["batch", "output"])
    pieces["opening/"].graph.input.append(forced)
    return graph.joined(pieces)


def _prove(whole: ModelProto, loop: Loop, items: Tensors, trials: list[Trial]) -> float:
    """The largest error of the loop, on padded items in one batch, against `generate` on each."""
    parts = loop_parts(loop, (value.name for value in whole.graph.input))
    graphs = [SessionBackend(whole).load(*each) for each in enumerate(parts)]
    generator = Generator(loop, HostSteps(loop, graphs))
    start = generator.start({name: tensor.numpy() for name, tensor in items.items()})
    for row, trial in enumerate(trials):
        start[names.HISTORY][row, loop.prompt :][: len(trial.tokens)] = trial.tokens
    count, wanted = max(len(trial.tokens) for trial in trials), [names.STEP_LOGITS, names.CHOICE]
    steps, errors = list(generator.steps.run(start, count, wanted)), []
    for row, trial in enumerate(trials):
        opening = len(trial.tokens) - len(trial.logits)
        for at, (token, found) in enumerate(zip(trial.tokens, steps, strict=False)):
            logits, choice = found[names.STEP_LOGITS][row, 0], int(found[names.CHOICE][row])
            scores = trial.scores[at - opening] if at >= opening else logits
            if at >= opening:
                theirs = trial.logits[at - opening]
                errors.append(relative_error(logits - theirs.mean(), theirs - theirs.mean()))
            is_tie = abs(scores[token] - scores[choice]) <= TIE
            if not (is_tie and max(errors, default=0) <= SAME_AS_FRAMEWORK):
                raise TrtforgeError(
                    f"the export differs from `generate` at token {at + 1} of a trial: "
                    f"it chose {choice} and `generate` chose {token}, with a relative error of "
                    f"{max(errors, default=0):.2g} in the logits.",
                    f"{UNFIT} Check its generation_config.json too.",
                )
    return max(errors)


def _driver(loop: Loop) -> DriverRecord:
    return DriverRecord(name="loop", options=loop.model_dump())
