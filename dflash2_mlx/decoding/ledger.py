"""What one reply has gained or lost against plain decoding, in plain steps.

A cycle that is expected to gain a little often loses, and such luck can last for a whole reply.
"""

# A reply may fall behind by this much, and by a share of its tokens.
_CREDIT, _SHARE = 2.0, 0.02


class Ledger:
    def __init__(self) -> None:
        self._balance = _CREDIT

    @property
    def has_credit(self) -> bool:
        return self._balance > 0

    def enter(self, tokens: int, steps: float) -> None:
        self._balance += tokens - steps + _SHARE * tokens
