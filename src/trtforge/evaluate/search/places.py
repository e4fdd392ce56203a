"""A rewrite that gains in one place and loses in another, chosen place by place."""

from collections.abc import Collection, Sequence

from trtforge.core.config.recipe import Recipe


def toggled(
    recipe: Recipe, chosen: Collection[str], places: Sequence[str], order: Sequence[str]
) -> Recipe:
    """With each of the chosen places turned off if it was on, and on if it was off."""
    owners = {place: place.split()[0] for place in places}
    was_on = {p for p in places if owners[p] in recipe.rewrites and p not in recipe.skip}
    on = was_on ^ {*chosen}
    names = {*recipe.rewrites} - {*owners.values()} | {owners[place] for place in on}
    skip = [place for place in places if owners[place] in names and place not in on]
    return recipe.model_copy(update={"rewrites": [n for n in order if n in names], "skip": skip})
