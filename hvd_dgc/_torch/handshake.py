"""Makes sure that all ranks train the same thing, before a mismatch can hang them."""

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

    def ensure(self, binding: Binding) -> None:
        """Compares the ranks at the first step, and whenever the trainable parameters change."""
        known, self._engine = self._engine, binding.engine
        if known and (known is binding.engine or known.tensors == binding.engine.tensors):
            return
        # A rank that changed alone meets the others' payloads on their channel. A greeting is
        # shorter than any payload, so both sides notice.
        channel = known.channel if known else "dgc.greeting"
        greeting = torch.tensor([fingerprint(self._facts(binding))], device=binding.ledger.device)
        greetings = self._communicator.allgather(greeting, channel)()
        if not torch.equal(greetings, greeting.expand(self._communicator.size)):
            self.forget()
            raise self.explain(binding, "the ranks are at different points of the program")

    def explain(self, binding: Binding, otherwise: str) -> ExchangeError:
        """Names the first difference between the ranks. All of them must call it."""
        facts = agreement.encode(self._facts(binding))
        gathered = self._communicator.allgather_bytes(facts, "dgc.facts", binding.ledger.device)
        difference = agreement.first_difference(gathered)
        return ExchangeError(f"The ranks differ: {difference}." if difference else otherwise)

    @staticmethod
    def _facts(binding: Binding) -> dict[str, str]:
        step = (
            "the number of steps taken (after loading on one rank, broadcast the optimizer state)"
        )
        return binding.engine.description() | {step: str(binding.step)}
