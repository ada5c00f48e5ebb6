"""The errors that stand in for a wrong posterior. Each message names the cause and the remedy."""


class ModelError(ValueError):
    """The model, or the data given to it, is outside what `AutoVKF` can serve."""


class InferenceError(ValueError):
    """The model was read, but no posterior that can be trusted was found for these data."""

    @staticmethod
    def for_nan_draws(site: str, count: int) -> "InferenceError":
        return InferenceError(
            f"{count} draws of site '{site}' are NaN: the model is unstable at some plausible values of its "
            "globals. Rule those out with tighter priors, or use float64 with `numpyro.enable_x64()`."
        )


class NotConvergedError(InferenceError):
    pass


class SeveralModesError(InferenceError):
    pass


class StorageError(ValueError):
    """A file is damaged, too new, or for another guide; or something cannot be saved."""


class PoorFitWarning(UserWarning):
    """The importance weights of the draws that `to_arviz` returned are poor. `check` says more."""
