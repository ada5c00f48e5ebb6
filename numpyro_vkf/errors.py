"""The errors that stand in for a wrong posterior. Each message names the cause and the remedy."""

from collections.abc import Collection


def quoted(names: Collection[str]) -> str:
    """The first few, for a message."""
    return ", ".join([f"'{name}'" for name in list(names)[:6]] + ["..."] * (len(names) > 6))


class ModelError(ValueError):
    """The model, or the data given to it, is outside what `AutoVKF` can serve.

    Example::

        try:
            guide.filter(params, x, y * jnp.nan)
        except ModelError as error:
            print(error)  # The data for site 'y' hold NaN or infinite values. Mark the gaps with a mask: ...
    """


class InferenceError(ValueError):
    """The model was read, but no posterior that can be trusted was found for these data.

    Example::

        try:
            guide.sample_posterior(key, params, x, 1e7 * y)
        except InferenceError as error:
            print(error)  # The noise of site ... is too small for float32 at the state's magnitude: ...
    """


class NotConvergedError(InferenceError):
    pass


class SeveralModesError(InferenceError):
    pass


class StorageError(ValueError):
    """A file is damaged, too new, or for another guide; or something cannot be saved.

    Example::

        try:
            load("guide.npz", AutoVKF(model, prefix="other"))
        except StorageError as error:
            print(error)  # guide.npz was saved from a guide whose prefix is 'auto', not 'other'. ...
    """


class PoorFitWarning(UserWarning):
    """The weights of the draws that `to_arviz` returned are poor, or `calibrate` left simulations out.

    Example::

        warnings.simplefilter("error", PoorFitWarning)
    """
