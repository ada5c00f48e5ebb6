"""The errors that stand in for a wrong posterior. Each message names the cause and the remedy."""


class ModelError(ValueError):
    """The model, or the data given to it, is outside what `AutoVKF` can serve."""


class InferenceError(ValueError):
    """The model was read, but no posterior that can be trusted was found for these data."""


class NotConvergedError(InferenceError):
    pass


class SeveralModesError(InferenceError):
    pass


class StorageError(ValueError):
    """A file is damaged, too new, or for another guide; or something cannot be saved."""


class PoorFitWarning(UserWarning):
    """The importance weights of the draws that `to_arviz` returned are poor. `check` says more."""
