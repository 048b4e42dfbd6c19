"""The built-in recipes: ordinary `Loop` scripts, run as `python -m shoal.trainers.recipes NAME`.

They train through `Loop`, and may also use the optimisers and the node's cache of data sets.
"""


class RecipeError(Exception):
    """The recipe's parameters or data are wrong. The message is all that the user needs."""
