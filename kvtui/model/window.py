"""A model's context window, and the RoPE scaling that extends it.

A cache's keys are rotated once, so the scaling is fixed when the cache is planned. It is a factor for YaRN, or
LongRoPE's long frequencies, and `Identity.yarn_factor` holds either.
"""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvtui.model.families import FAMILIES

# transformers chooses LongRoPE's frequencies again in every pass, on the host in 5.17. Another name keeps them fixed.
_FIXED_LONGROPE = "kvtui_longrope"
ROPE_INIT_FUNCTIONS[_FIXED_LONGROPE] = ROPE_INIT_FUNCTIONS["longrope"]
_YARN_FACTORS = (2.0, 4.0)


class Window:
    def __init__(self, text_config: Any) -> None:
        rope, family = getattr(text_config, "rope_parameters", None) or {}, FAMILIES.get(text_config.model_type)
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings", 0)
        self.native = int(text_config.max_position_embeddings)  # the limit when no --context is given
        if dual_chunk := getattr(text_config, "dual_chunk_attention_config", None):
            self.native = min(self.native, dual_chunk.get("original_max_position_embeddings", self.native))
        elif family and family.longest and kind == "default":
            self.native = min(self.native, family.longest)
        self.is_longrope = kind == "longrope"
        self._unstretched = self._trained = self.native
        factors: list[float] = []
        if self.is_longrope:
            self._unstretched = self._trained = min(original, self.native)
            factors = [self.native / self._trained]
        elif family and family.yarn and self.native >= family.yarn[0]:
            self._trained, longest = family.yarn
            if kind == "default":
                factors = [factor for factor in _YARN_FACTORS if self._trained * factor <= longest]
            elif kind == "yarn" and original == self._trained:  # the user added YaRN, but not a longer window
                factors = [float(rope["factor"])]
        self.factors = [factor for factor in factors if self.tokens(factor) > self._unstretched]  # smallest first

    def tokens(self, factor: float | None) -> int:
        return round(self._trained * factor) if factor else self._unstretched

    def stretch(self, text_config: Any, factor: float | None) -> None:
        """Change this configuration, which must be a copy, so that the model is built with this RoPE scaling."""
        if self.is_longrope:
            rope = text_config.rope_parameters
            rope.update(rope_type=_FIXED_LONGROPE, short_factor=rope["long_factor" if factor else "short_factor"])
        elif factor:
            yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": self._trained}
            text_config.rope_parameters.update(yarn)
            text_config.max_position_embeddings = self.tokens(factor)

    def notice(self, factor: float | None) -> str:
        """Return a notice about this RoPE scaling for the user, or an empty string."""
        if self.is_longrope and self.factors and not factor:
            return (
                f"A text this short gets LongRoPE's short frequencies, with a window of {self._unstretched:,} tokens. "
                f"For a longer conversation, prefill with --context {self.native}."
            )
        if factor and not self.is_longrope:
            passed = f"The text passes the model's native window of {self.native:,} tokens"
            return f"{passed}, so YaRN stretches it {factor:g}x."
        return ""
