"""All that differs between CUDA C++ and OpenCL C, as format strings."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """The prelude defines the short type names, `as_TYPE` for bit casts, and three functions a 16-bit float.

    `to_TYPEs` rounds two floats to nearest even and packs them into a word, the first into its low half.
    `low_TYPE` and `high_TYPE` give them back. Tensor cores also need `load_blocks`, `load_blocks_transposed`
    and `mma_TYPE`, as in `gpu.warps`.
    """

    prelude: str
    head: str  # of the kernel function
    parameter: str
    pointer: str  # makes {name} of the parameter, if it is not that already
    spaces: tuple[str, str]  # qualify a pointer to an argument, and to a shared array
    shared: str
    group: str
    thread: str
    barrier: str
    vector: str
    single: str  # the suffix of float32 functions
    unroll: str  # comes before a loop of many or unknown rounds


_ROUND_BY_BITS = """uint rounded(float x) {
  uint bits = as_uint(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}"""
_WIDEN_BY_BITS = """#define low_bfloat16(word) as_float((uint)(word) << 16)
#define high_bfloat16(word) as_float((word) & 0xffff0000u)"""

OPENCL = Dialect(
    prelude=f"""#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long int64;
{_ROUND_BY_BITS}
uint to_bfloat16s(float low, float high) {{ return rounded(low) | rounded(high) << 16; }}
{_WIDEN_BY_BITS}
uint to_float16s(float low, float high) {{
  ushort2 pair;
  vstore_half2_rte((float2)(low, high), 0, (__private half *)&pair);
  return pair.x | (uint)pair.y << 16;
}}
float low_float16(uint word) {{
  ushort bits = word;
  return vload_half(0, (const __private half *)&bits);
}}
#define high_float16(word) low_float16((word) >> 16)
""",
    head="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}",
    # A buffer and an offset, as sub-buffers must be aligned to as much as a page.
    parameter="__global {type} *restrict {name}, ulong {name}_bytes",
    pointer="{name} += {name}_bytes / sizeof({type});",
    spaces=("__global ", "__local "),
    shared="__local {type} {name}[{size}] __attribute__((aligned(16)));",
    group="get_group_id(0) + get_global_offset(0) / {threads}",  # a long launch comes in pieces
    thread="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    vector="({type})({parts})",
    single="",
    unroll="",
)

_TENSOR_CORES = r"""#define LOAD_BLOCKS(name, how) \
__device__ inline uint4 name(const ushort *line) { \
  uint4 w; \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w) : "r"((uint)__cvta_generic_to_shared(line)) : "memory"); \
  return w; \
}
LOAD_BLOCKS(load_blocks, "")
LOAD_BLOCKS(load_blocks_transposed, ".trans")
#define MMA(name, type) \
__device__ inline float4 name( \
    uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, float c0, float c1, float c2, float c3) { \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
    : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  return make_float4(c0, c1, c2, c3); \
}
MMA(mma_bfloat16, "bf16")
MMA(mma_float16, "f16")"""

CUDA = Dialect(
    prelude=f"""typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64;
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_int __float_as_int
{_WIDEN_BY_BITS}
__device__ inline float low_float16(uint word) {{
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)word));
  return value;
}}
#define high_float16(word) low_float16((word) >> 16)
__device__ inline uint to_float16s(float low, float high) {{
  uint word;
  asm("{{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {{l, h}}; }}"
      : "=r"(word) : "f"(low), "f"(high));
  return word;
}}
#if __CUDA_ARCH__ >= 800
{_TENSOR_CORES}
__device__ inline uint to_bfloat16s(float low, float high) {{
  uint word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}}
#else
__device__ inline {_ROUND_BY_BITS}
__device__ inline uint to_bfloat16s(float low, float high) {{ return rounded(low) | rounded(high) << 16; }}
#endif
""",
    head='extern "C" __global__ void __launch_bounds__({threads}) {name}',
    parameter="{type} *__restrict__ {name}",
    pointer="",
    spaces=("", ""),
    shared="__shared__ __align__(16) {type} {name}[{size}];",
    group="blockIdx.x",
    thread="threadIdx.x",
    barrier="__syncthreads();",
    vector="make_{type}({parts})",
    single="f",
    unroll="#pragma unroll 4",
)
