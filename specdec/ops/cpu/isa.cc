// The kernels, compiled once for each instruction set. All their functions have internal linkage
// and use none of the standard library's, so no instruction can leak from one copy to another.
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "pack.h"

namespace specdec {

#if defined(SPECDEC_AVX512)
const Kernels avx512_kernels = {linear, experts, attention, pack};
#elif defined(SPECDEC_AVX2)
const Kernels avx2_kernels = {linear, experts, attention, pack};
#else
const Kernels portable_kernels = {linear, experts, attention, pack};
#endif

}  // namespace specdec
