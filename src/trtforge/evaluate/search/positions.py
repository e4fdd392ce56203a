"""A rewrite that gains in one position and loses in another, chosen position by position."""

from collections.abc import Collection, Sequence

from trtforge.core.config.recipe import Recipe


def toggled(
    recipe: Recipe, chosen: Collection[str], positions: Sequence[str], order: Sequence[str]
) -> Recipe:
    """With each of the chosen positions turned off if it was on, and on if it was off."""
    owners = {position: position.split()[0] for position in positions}
    was_on = {p for p in positions if owners[p] in recipe.rewrites and p not in recipe.skip}
    on = was_on ^ {*chosen}
    names = {*recipe.rewrites} - {*owners.values()} | {owners[position] for position in on}
    skip = [position for position in positions if owners[position] in names and position not in on]
    return recipe.model_copy(update={"rewrites": [n for n in order if n in names], "skip": skip})
