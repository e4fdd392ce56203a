"""A model's generation settings, as a part of its step."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from trtforge.core.errors import TrtforgeError, listed
from trtforge.runtime.drivers.loop.record import Loop

NEVER = -1e30
# These change which token is chosen, and a step cannot apply them.
UNAPPLIED = {
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "guidance_scale": 1,
    "exponential_decay_length_penalty": None, "sequence_bias": None, "stop_strings": None,
    "return_timestamps": False, "watermarking_config": None,
}  # fmt: skip


def as_list(value: Any) -> list[Any]:
    """A setting that may be one value, several or none."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def make_greedy(settings: Any, has_encoder: bool) -> Iterator[str]:
    """Take out the settings that are not applied, with a note for each."""
    if (settings.num_beams or 1) > 1:
        yield f"The model asks for beam search ({settings.num_beams} beams). Decoding is greedy."
    if settings.do_sample:
        yield "The model asks for sampling. It was validated greedily, and `Predictor` can sample."
    settings.num_beams, settings.do_sample, settings.num_return_sequences = 1, False, 1
    # A decoder's least length counts its prompt, and the padding before that.
    idle = UNAPPLIED | ({} if has_encoder else {"min_length": 0, "forced_bos_token_id": None})
    dropped = [key for key, off in idle.items() if getattr(settings, key, None) not in (None, off)]
    for key in dropped:
        setattr(settings, key, None)
    if any(word[1:] for word in settings.bad_words_ids or ()):
        settings.bad_words_ids = [word for word in settings.bad_words_ids if not word[1:]] or None
        dropped.append("bad_words_ids of several tokens")
    if dropped:
        yield f"These generation settings are not applied: {listed(dropped)}."


def openings(settings: Any) -> list[list[int]]:
    """The tokens that a speech model may open its answer with: its language, its task."""
    fixed = dict(getattr(settings, "forced_decoder_ids", None) or ())
    if (languages := getattr(settings, "lang_to_id", None)) and settings.is_multilingual:
        tasks, named = settings.task_to_id, getattr(settings, "language", None)
        task = getattr(settings, "task", None)
        if named or task:
            fixed = {1: named and _language(named, languages), 2: tasks[task or "transcribe"]}
        found = [as_list(fixed.get(1)) or [*languages.values()], as_list(fixed.get(2))]
    else:
        found = []
    untimed = as_list(getattr(settings, "no_timestamps_token_id", None))
    return [tokens for tokens in (*found, untimed) if tokens]


def _language(name: str, languages: dict[str, int]) -> int:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().strip("<|>"))
    if f"<|{code}|>" not in languages:
        known = listed(sorted(each.strip("<|>") for each in languages))
        raise TrtforgeError(f'the model has no language "{name}".', f"Give one of {known}.")
    return languages[f"<|{code}|>"]


class Rules(torch.nn.Module):
    """From logits to the scores that the best token is chosen by."""

    def __init__(self, settings: Any, loop: Loop) -> None:
        super().__init__()
        self.loop, self.penalty = loop, settings.repetition_penalty or 1
        self.ngram = settings.no_repeat_ngram_size or 0
        steps = list(_allowed(settings, loop))
        keys = [row.numpy().tobytes() for row in steps]
        rows = dict(zip(keys, steps, strict=True))  # `torch.unique` takes seconds over such rows.
        table = torch.stack(list(rows.values()))
        self.is_free = bool(table.all())
        self.register_buffer("allowed", table.float())
        self.register_buffer("rule_at", torch.tensor(list(map(list(rows).index, keys))))

    def forward(self, logits: Any, history: Any, place: Any, pads: Any) -> Any:
        """`place` is where in the history the token will go."""
        places, scores = torch.arange(self.loop.places + 1), logits.clone()
        known = (places < place) & (places >= pads[:, None])
        if self.penalty != 1:
            lowered = torch.where(scores < 0, scores * self.penalty, scores / self.penalty)
            scores = torch.where(self._among(history, known), lowered, scores)
        if self.ngram:
            count = len(places) - self.ngram + 1
            repeats = known[:, :count] & known[:, self.ngram - 1 :]
            for at in range(self.ngram - 1):
                last = history.index_select(1, (place - self.ngram + 1 + at).clamp(min=0))
                repeats = repeats & (history[:, at : at + count] == last)
            scores = torch.where(self._among(history[:, self.ngram - 1 :], repeats), NEVER, scores)
        if not self.is_free:
            step = (place - self.loop.prompt).clamp(0, self.loop.output - 1)
            allowed = self.allowed.index_select(0, self.rule_at.index_select(0, step))
            # A token that is the only one allowed must win, even if it repeats.
            scores = torch.where(allowed > 0, scores.clamp(min=NEVER / 2), NEVER)
        return scores

    def _among(self, tokens: Any, counted: Any) -> Any:
        size = self.loop.vocabulary
        marks, at = torch.zeros(tokens.shape[0], size + 1), torch.where(counted, tokens, size)
        return marks.scatter(1, at, torch.ones_like(at, dtype=marks.dtype))[:, :size] > 0


def _allowed(settings: Any, loop: Loop) -> Iterator[Any]:
    """For each step, which tokens it may choose."""

    def marked(tokens: Collection[int]) -> Any:
        return torch.isin(
            torch.arange(loop.vocabulary), torch.tensor(list(tokens), dtype=torch.long)
        )

    opening = openings(settings)
    bad = [word[0] for word in settings.bad_words_ids or () if word[0] not in loop.end_tokens]
    free = ~marked([*as_list(settings.suppress_tokens), *bad])
    forced = dict(enumerate(opening or filter(None, [as_list(settings.forced_bos_token_id)])))
    least = max(len(opening) + (settings.min_new_tokens or 0), (settings.min_length or 0) - 1)
    first_free = len(forced)
    if ending := as_list(settings.forced_eos_token_id):
        forced[loop.output - 1] = ending
    for step in range(loop.output):
        barred = as_list(settings.begin_suppress_tokens) if step == first_free else []
        barred += loop.end_tokens if step < least else []
        yield marked(forced[step]) if step in forced else free & ~marked(barred)
