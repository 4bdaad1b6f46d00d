"""What the processor that Numba compiles for can do, and the tile shape that suits it."""

import ctypes
import platform
import sys

from numba.core import codegen, config
from numba.core.registry import cpu_target

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def _system_reports_sdot() -> bool:
    if platform.machine() not in ("aarch64", "arm64"):
        return False
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        answer = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(answer))
        name = b"hw.optional.arm.FEAT_DotProd"
        libc.sysctlbyname(name, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(answer.value)
    return bool(libc.getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)


# LLVM's list of the host's features omits this one. Numba reads the setting once, when it makes its target below.
if config.CPU_FEATURES is None and _system_reports_sdot():
    config.CPU_FEATURES = f"{codegen.get_host_cpu_features()},+dotprod".lstrip(",")

_triple, _name, _features = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}

IS_X86 = _triple.startswith("x86_64")
IS_ARM = _triple.startswith(("aarch64", "arm64"))
IS_ZEN = _name.startswith("znver")

# Without these, LLVM calls a library function per lane: slow for FMA, and missing for float16.
HAS_FMA = IS_ARM or "fma" in _FEATURES
HAS_FLOAT16 = IS_ARM or "f16c" in _FEATURES
# One instruction adds four products of bytes to each 32-bit lane: VNNI on x86, and `sdot` on Arm.
HAS_BYTE_DOT = bool(_FEATURES & {"avx512vnni", "avxvnni", "dotprod"})

if "avx512bw" in _FEATURES:
    REGISTER_LANES, _REGISTERS = 16, 32
elif "avx2" in _FEATURES:
    REGISTER_LANES, _REGISTERS = 8, 16
else:
    REGISTER_LANES, _REGISTERS = 4, 32 if IS_ARM else 16

# The floats in a vector: the outputs in a panel of weights, and the tokens in a page.
LANES = max(16, 2 * REGISTER_LANES)

# A tile's sums take three quarters of the registers, which leaves room for a row of weights.
TILE_ROWS = _REGISTERS * 3 // 4 // (LANES // REGISTER_LANES)

# An int8 tile also holds what it widens, and each output's scale. x86 can leave those in memory.
INT8_TILE_ROWS = TILE_ROWS if IS_X86 else 4

# With AVX-512, an unpacked run and its factors take 22 registers, which leaves room for three rows' sums.
# With AVX2 the run lies on the stack, and a taller tile spreads the cost of fetching it.
SHARING_TILE_ROWS = 3 if REGISTER_LANES == 16 else 4
# A tile that unpacks as it goes needs registers for one quad only.
UNPACKING_TILE_ROWS = 6 if IS_X86 else 4

CACHE_LINE = 64
