"""The package's own exceptions."""


class BuildError(RuntimeError):
    """Native code could not be built."""


class ExchangeError(RuntimeError):
    """The ranks disagree about what they are training."""


class MalformedPayloadError(ExchangeError):
    """A received payload failed its checks."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. Every rank raises it."""
