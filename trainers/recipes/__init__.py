"""The built-in recipes: ordinary `Loop` scripts, run as `python -m shoal.trainers.recipes NAME`.

They may use what a user's script may: the names of `shoal.trainers`.
"""


class RecipeError(Exception):
    """The recipe's parameters or data are wrong. The message is all that the user needs."""
