"""The tags of token classification, in any of the usual schemes: BIO, IOB1, IO, BIOES and BILOU."""

import re
from collections.abc import Sequence

TAG = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)


def tag_parts(tag: str) -> tuple[str, str]:
    """A tag's position in its entity, as B, I, E, S or O, and the entity's kind."""
    if match := TAG.fullmatch(tag):
        return {"L": "E", "U": "S"}.get(match[1].upper(), match[1].upper()), match[2]
    return ("O", "") if tag.upper() == "O" else ("I", tag)


def tagged_entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's kind, first word and last word, by the rules of CoNLL's evaluation."""
    entities: list[tuple[str, int, int]] = []
    open_kind = None
    for word, (position, kind) in enumerate(map(tag_parts, tags)):
        if position in "IE" and kind == open_kind:
            entities[-1] = (kind, entities[-1][1], word)
        elif position != "O":
            entities.append((kind, word, word))
        open_kind = kind if position in "BI" else None
    return entities
