"""The gap between an export and the trained model, and what a gap of that size means."""

from dataclasses import dataclass

_FP32_NOISE = 2e-4
"""Merging an adapter changes the order of sums in fp32, which gives gaps of about 1e-5."""
_SUSPECT, _WRONG = 3, 6
"""Multiples of the estimate of rounding. It is one draw on a few tokens, and a sound export is another."""
_ALWAYS_MATTERS = 0.05


@dataclass(frozen=True, kw_only=True)
class Gap:
    """How far an export is from the trained model. Each figure is a mean absolute difference over a sample's tokens."""

    quantity: str
    """What was compared: "log-probability" or "score"."""
    rows: str
    tokens: int
    dtype: str
    """Of the export's files."""
    gap: float
    """Between the export and the model as training computed it."""
    largest: float
    """The same, at the token where they differ most."""
    unquantized_gap: float | None
    """After QLoRA, between the export and the trained adapter on unquantized weights, which is what it should be."""
    rounding: float
    """What rounding every weight to `dtype` does."""
    training: float
    """Between the model before training and after."""
    from_untrained: float
    """Between the export and the model before training."""

    @property
    def _error(self) -> float:
        return self.gap if self.unquantized_gap is None else self.unquantized_gap

    def _exceeds(self, multiple: float) -> bool:
        return not self._error <= multiple * self.rounding + _FP32_NOISE  # so that NaN does

    def summary(self) -> str:
        """One sentence, for the terminal and the card."""
        scale = f"training moved it by {self.training:.2g}"
        if self.rounding:
            scale += f", and rounding to {self.dtype} by about {self.rounding:.2g}"
        return f"{self.gap:.2g} in {self.quantity} a token, on {self.rows}; {scale}."

    def fault(self) -> str | None:
        """Why the export can't pass for the trained model, if it can't."""
        if self._exceeds(0) and self.from_untrained < self._error / 10:
            return f"it computes what the model did before training, {self._error:.2g} away in {self.quantity} a token"
        if self._exceeds(_WRONG) and not self._error < min(_ALWAYS_MATTERS, self.training / 4):
            return (
                f"it is {self._error:.2g} away in {self.quantity} a token, where rounding to {self.dtype} explains "
                f"{self.rounding:.2g} and training moved the model by {self.training:.2g}"
            )
        return None

    def warnings(self) -> list[str]:
        """What the user should know about an export that has no fault. Each goes on from the export's name."""
        found = []
        if self.unquantized_gap is not None:
            found.append(
                f"has unquantized weights under an adapter that was trained on 4-bit ones, which puts it "
                f"{self.gap:.2g} from the trained model in {self.quantity} a token. Apart from that, the gap is "
                f"{self._error:.2g}. `instep export --merge-into quantized` writes the model as it was trained."
            )
        if self._exceeds(_SUSPECT):
            found.append(
                f"is further from the trained model than rounding explains: {self._error:.2g} in {self.quantity} a "
                f"token, against {self.rounding:.2g}. Check it with `instep eval` before you rely on it."
            )
        elif self._exceeds(0) and self._error > self.training / 2:
            found.append(
                f"has been moved by rounding to {self.dtype} ({self._error:.2g}) about as far as by training "
                f"({self.training:.2g}), or further. `instep export --dtype fp32` writes it without rounding."
            )
        return found
