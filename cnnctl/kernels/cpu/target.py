"""The processor that kernels are generated for."""

from __future__ import annotations

from dataclasses import dataclass

from cnnctl.graph.dtypes import DType

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Target:
    """A processor in LLVM's terms. `features` is a list such as "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_amd(self) -> bool:
        return self.has("sse4a")  # Intel never adopted this extension.

    @property
    def has_separate_adders(self) -> bool:
        """Whether its vector additions are known to run at full speed beside its FMAs, as on Zen 5."""
        return self.is_amd and self.has("avx512vp2intersect")  # Zen 5 was the first with this extension.

    @property
    def has_bfloat16(self) -> bool:
        """Whether it has AVX-512 BF16, which rounds to bfloat16 and multiplies pairs of such numbers."""
        return self.has("avx512bf16")

    @property
    def has_amx(self) -> bool:
        """Whether it has Intel's tile registers, which multiply small matrices of bfloat16 numbers."""
        return self.has("amx-bf16") and self.has("avx512f")

    @property
    def vector_bytes(self) -> int:
        if self.has("avx512f"):
            return 64
        return 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """The number of vector registers that a kernel can use for its values."""
        if not self.is_x86 or self.has("avx512f"):
            return 32
        # Without FMA, one register holds each product until it is added.
        return 16 if self.has("fma") else 15

    def count_lanes(self, dtype: DType) -> int:
        """Return how many elements of this type fit in a vector register."""
        return self.vector_bytes // dtype.itemsize
