// The kernels, compiled once for each instruction set. All their functions have internal linkage
// and use none of the standard library's, so no instruction can leak from one copy to another.
#include "attention.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "pack.h"
#include "state_space.h"
#include "vocabulary.h"

namespace specdec {

constexpr Kernels kAll = {
    linear, experts, attention, pack, delta_rule, commit_delta_rule, state_space,
    commit_state_space, log_normalizer, top_k, smallest_cover, gumbel,
};

#if defined(SPECDEC_AVX512)
const Kernels avx512_kernels = kAll;
#elif defined(SPECDEC_AVX2)
const Kernels avx2_kernels = kAll;
#else
const Kernels portable_kernels = kAll;
#endif

}  // namespace specdec
