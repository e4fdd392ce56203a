"""The tags of token classification, in any of the usual schemes: BIO, IOB1, IO, BIOES and BILOU."""

import re

TAG = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)


def tag_parts(tag: str) -> tuple[str, str]:
    """A tag's position in its entity, as B, I, E, S or O, and the entity's kind."""
    if match := TAG.fullmatch(tag):
        return {"L": "E", "U": "S"}.get(match[1].upper(), match[1].upper()), match[2]
    return ("O", "") if tag.upper() == "O" else ("I", tag)
