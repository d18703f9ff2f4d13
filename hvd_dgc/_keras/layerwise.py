"""LARS and LAMB as Keras optimizers."""

from collections.abc import Sequence
from typing import Any

import keras

from hvd_dgc import exclusion
from hvd_dgc._keras import methods
from hvd_dgc._keras.optimizer import Fused, name_of, rebuilt, require_keras3
from hvd_dgc.layerwise import checked_lars_options, is_bias_or_norm


class Layerwise(Fused):
    """`excluded` has a flag for each variable. It is what a saved model keeps of `exclude`."""

    def __init__(
        self, exclude: Any = None, excluded: Sequence[bool] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.__dict__.update(_exclude=exclusion.checked(exclude), _saved_flags=excluded)

    def get_config(self) -> dict[str, Any]:
        flags = self._flags if self.built else self._saved_flags
        rule = {"exclude": self._exclude} if flags is None else {"excluded": list(flags)}
        return {**super().get_config(), **rule}

    def _excluded(self, variables: Sequence[Any]) -> Sequence[bool]:
        if self._saved_flags is not None:
            if len(self._saved_flags) != len(variables):
                raise ValueError(
                    f"It was saved for {len(self._saved_flags)} variables, not {len(variables)}."
                )
            return list(self._saved_flags)
        named = [(name_of(variable), variable) for variable in variables]
        exclusion.warn_of_idle_patterns(self._exclude, [name for name, _ in named])
        return exclusion.excluded(
            is_bias_or_norm if self._exclude is None else self._exclude, named
        )


@keras.saving.register_keras_serializable("hvd_dgc")
class Lars(Layerwise, keras.optimizers.SGD):
    _method = methods.Lars()

    def __init__(self, lars: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.__dict__["lars"] = checked_lars_options(lars)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "lars": self.lars}


@keras.saving.register_keras_serializable("hvd_dgc")
class Lamb(Layerwise, keras.optimizers.Adam):
    _method = methods.Lamb()


def lars(optimizer: Any, options: dict[str, Any], exclude: exclusion.Exclude | None) -> Lars:
    require_keras3(optimizer)
    if not isinstance(methods.of(optimizer), methods.Sgd):
        raise TypeError(f"LARS wraps keras.optimizers.SGD, not {type(optimizer).__name__}.")
    return _wrap(Lars, optimizer, lars=options, exclude=exclude)  # type: ignore[no-any-return]


def lamb(optimizer: Any, exclude: exclusion.Exclude | None) -> Lamb:
    require_keras3(optimizer)
    if not isinstance(methods.of(optimizer), methods.Adam):
        raise TypeError(
            f"LAMB wraps keras.optimizers.Adam or AdamW, not {type(optimizer).__name__}."
        )
    return _wrap(Lamb, optimizer, exclude=exclude)  # type: ignore[no-any-return]


def _wrap(cls: type, optimizer: Any, **options: Any) -> Any:
    wrapped = rebuilt(cls, optimizer, **options)
    wrapped._method.rule(wrapped)  # refuses what the kernels cannot do
    if optimizer.built:
        wrapped.continue_from(optimizer)
    return wrapped
