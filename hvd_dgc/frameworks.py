"""Finds the framework that an object belongs to, so that only that one is ever loaded."""

from importlib import import_module
from types import ModuleType

_FRAMEWORKS = {
    "torch": "torch",
    "tensorflow": "tensorflow",
    "keras": "tensorflow",
    "tf_keras": "tensorflow",
}


def framework_of(thing: object) -> str:
    for cls in type(thing).__mro__:
        if framework := _FRAMEWORKS.get(cls.__module__.partition(".")[0]):
            return framework
    raise TypeError(f"expected a torch, TensorFlow or Keras object, not {type(thing).__name__}")


def front_end(thing: object) -> ModuleType:
    return import_module(f"hvd_dgc.{framework_of(thing)}")
