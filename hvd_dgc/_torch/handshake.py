"""Makes sure that all ranks train the same thing, before a mismatch can hang them."""

from collections.abc import Callable

import torch

from hvd_dgc import agreement
from hvd_dgc._torch.binding import Binding
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc.engine import Engine
from hvd_dgc.errors import ExchangeError
from hvd_dgc.layout import fingerprint


class Handshake:
    def __init__(self, communicator: TorchCommunicator) -> None:
        self._communicator = communicator
        self._engine: Engine | None = None

    def forget(self) -> None:
        """Starts again as a new worker would."""
        self._engine = None

    def is_due(self, binding: Binding) -> bool:
        """At the first step, and whenever the trainable parameters change."""
        return self._engine is None or self._engine.identity != binding.engine.identity

    def greet(self, binding: Binding) -> Callable[[], None]:
        """Returns a function that waits for the others' greetings, and raises if any differs."""
        # A rank that changed alone meets the others' payloads on their channel. A greeting is
        # shorter than any payload, so both sides notice.
        channel = self._engine.channel if self._engine else "dgc.greeting"
        self._engine = binding.engine
        word = fingerprint(binding.engine.identity, binding.step)
        greeting = torch.tensor([word], device=binding.ledger.device)
        greetings = self._communicator.allgather(greeting, channel)

        def compare() -> None:
            if not torch.equal(greetings(), greeting.expand(self._communicator.size)):
                self.forget()
                raise self.explain(binding, "the ranks are at different points of the program")

        return compare

    def explain(self, binding: Binding, otherwise: str) -> ExchangeError:
        """Names the first difference between the ranks. All of them must call it."""
        facts = agreement.encode(binding.engine.description(binding.step))
        gathered = self._communicator.allgather_bytes(facts, "dgc.facts", binding.ledger.device)
        return ExchangeError(agreement.first_difference(agreement.decode(gathered)) or otherwise)
