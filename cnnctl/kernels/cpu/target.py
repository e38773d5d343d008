"""The processor that kernels are generated for."""

from __future__ import annotations

from dataclasses import dataclass

from cnnctl.graph.dtypes import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """Vector registers free for a kernel's values. A multiply-add in two steps takes one."""
        if not self.is_x86 or self.has("avx512f"):
            return 32
        return 16 if self.has("fma") else 15

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize
