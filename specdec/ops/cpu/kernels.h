// What the FFI handlers hand to the kernels.
//
// isa.cc includes this file and is compiled once for each instruction set. The linker would merge
// the copies of an inline function, and could keep the AVX-512 one, so nothing here is linked.
#pragma once

#include <cstdint>

namespace specdec {

// Covers the handlers' signatures and the panel layout. Equals INTERFACE_VERSION in native.py.
constexpr int kInterfaceVersion = 12;

enum class Isa { kPortable, kAvx2, kAvx512 };
enum class Format { kFloat32, kBfloat16, kInt16, kInt8, kMxfp4, kFp8, kGrid, kStepped };
enum class Source { kFloat32, kBfloat16, kFloat16 };
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kClampedSwiglu };

// A packed weight is a sequence of panels of 64 outputs, padded with zeros. A panel is a sequence
// of strips of 64 inputs, and a strip a sequence of lines, each with one 32-bit word per output:
//
//   float32   64 lines of one input
//   bfloat16  32 lines of two inputs, the first in the low half
//   int16     32 lines of two signed inputs, the first in the low half
//   int8      a line of scales, then 16 lines of four signed inputs
//   mxfp4     a line of scales, then 8 lines of eight E2M1 numbers, the first in the lowest bits
//   fp8       a line of float32 scales, then 16 lines of four E4M3 numbers
//
// A word of scales holds two bfloat16 numbers, one for each group of 32 inputs. An int16 panel has
// no such words, and ends with a line of float32 scales, one for each output.
constexpr int kPanel = 64;
constexpr int kStrip = 64;
constexpr int kGroup = 32;
constexpr int kStripLines[] = {64, 32, 32, 17, 9, 17};  // By Format, up to kFp8.
constexpr int kEndLines[] = {0, 0, 1, 0, 0, 0};

// A grid's panel is a sequence of blocks of 256 inputs, of which the last may have fewer strips.
// A block is a header, and then `bits` lines of unsigned levels for each 32 inputs. These lines are
// planes of 8, 4, 2 and 1 bits, the widest first, which has a level's lowest bits. Input 4q + i is
// in byte i of a plane's line q * width / 8, from bit q * width % 8.
//
//   kGrid      weight = scale * step * (level - zero) + base * shift
//              The header has each span's scale and base, then each group's step, then its shift.
//              Steps and shifts are signed bytes, or else 1. Each of the three starts a new line.
//   kStepped   weight = scale * (step * level + 4 * shift - 128), and the bracket fits in a byte
//              Header line 0 has the block's bfloat16 scale in its high half, and the low 2 bits of
//              the 8 shifts. Line 1 has 4 bits of each step less one, and line 2 the shifts'
//              high 4 bits.
constexpr int kBlock = 256;

struct Grid {
  int32_t bits, header_lines, zero, span, group;
  bool has_bases, has_steps, has_shifts;
  bool is_wide;  // Scales and bases are float32, not float16.
};

// int16 products are summed as integers over groups of 128 inputs. Each group of weights and of
// activations is scaled to an L2 norm within these bounds, and rounding adds less than 6 to it. By
// the Cauchy-Schwarz inequality, no sum can then overflow.
constexpr int kInt16Group = 128;
constexpr float kInt16WeightNorm = 32750, kInt16ActivationNorm = 65500;
static_assert((kInt16WeightNorm + 10.) * (kInt16ActivationNorm + 10.) < INT32_MAX);

namespace {

constexpr int64_t panel_lines(Format format, const Grid& grid, int64_t inputs) {
  const int64_t strips = (inputs + kStrip - 1) / kStrip, blocks = (inputs + kBlock - 1) / kBlock;
  if (format >= Format::kGrid) return blocks * grid.header_lines + strips * 2 * grid.bits;
  return strips * kStripLines[static_cast<int>(format)] + kEndLines[static_cast<int>(format)];
}

}  // namespace

struct Norm {
  const float* scale;  // Null for no norm.
  const float* bias;   // May be null.
  float eps;
  bool center;
};

struct Linear {
  int64_t batch, tokens, inputs, outputs;  // With `gated`, `out` is half as wide as `outputs`.
  const float* x;
  const uint32_t* panels;
  Format format;
  Grid grid;
  const int32_t* count;  // May be null, like `bias` and `residual`.
  Norm norm;
  const float* bias;
  Activation activation;
  float limit, alpha;  // Of kClampedSwiglu.
  bool gated;
  const float* residual;
  float* out;
};

// The panels and biases of `up` and `down` hold one matrix after another, one for each expert.
struct Experts {
  Linear up, down;  // Their `out` has a row for each token and each of its experts.
  int64_t experts, per_token;
  const int32_t* chosen;
  const float* shares;
  const float* residual;  // May be null.
  int32_t *order, *ends;  // Scratch: an entry for each of `chosen`, and one for each expert.
  float* out;
};

// The entries of a page. Equals PAGE in ops/pages.py.
constexpr int64_t kPage = 32;

// Where the rows' entries lie in a cache of shape [pools][heads][stored][depth].
struct Storage {
  int64_t rows_per_pool, stored;
  const int32_t* table;  // Each row's page numbers. If null, a row has a pool to itself.
  int64_t table_width;
};

struct Attention {
  int64_t batch, tokens, heads, group, depth, capacity, slots;
  Storage storage;
  const float* qkv;
  int64_t kv_parts;  // What follows a head's queries: key and value, one part for both, or nothing.
  void *keys, *values;
  bool is_float16;  // Or else float32.
  bool is_ring;  // Entry `i` lies at `i % capacity`.
  // With no slots, tokens only read the committed entries, and token `t` is at position `t`.
  const int32_t *length, *start, *count, *parents;
  bool is_causal;  // If not, the slots are a chain, and all tokens see up to the last live one.
  bool shares_window;  // Every token's window starts where that of position `length` does.
  Norm query_norm, key_norm, value_norm;
  const float* sinks;  // May be null.
  const float* position_bias;  // May be null. For each query head, offsets from -reach to reach.
  int64_t reach;
  int64_t rotated;  // Features that `cos` and `sin` rotate; may be 0.
  const float *cos, *sin;
  float scale;
  int64_t window;  // 0 for none, like `soft_cap`.
  float soft_cap;
  float* out;
};

// Where the tokens of a pass lie among the tentative slots.
struct Tree {
  int64_t tokens, slots;
  const int32_t *start, *count, *parents;
};

// The slots that a commit keeps.
struct Path {
  int64_t steps;
  const int32_t *slots, *count;
};

// ops/delta_rule.py gives the shapes. The convolution reads `past` tokens before its own.
struct DeltaRuleCache {
  int64_t batch, heads, group, key_size, value_size, past, slots;
  float *state, *window, *log_decays, *keys, *updates;
};

struct DeltaRule {
  DeltaRuleCache cache;
  Tree tree;
  const float *x, *conv, *log_rates, *step_bias;
  Norm norm;
  float* out;
};

// ops/state_space.py gives the shapes.
struct StateSpace {
  int64_t batch, entries, channels, slots;
  float* state;
  const float *rates, *sizes, *drives, *writes;
};

struct Matrix {
  const char* data;
  int64_t outputs, inputs, output_stride, input_stride;  // Strides are in bytes.
  Source source;
};

// The shape of a matrix with a value for each token of the vocabulary.
struct Rows {
  int64_t count, size;
};

struct Pool;

struct Kernels {
  void (*linear)(const Linear&, Pool&);
  void (*experts)(const Experts&, Pool&);
  void (*attention)(const Attention&, Pool&);
  void (*pack)(const Matrix&, Format, const Grid&, uint32_t* panels);
  void (*delta_rule)(const DeltaRule&, Pool&);
  void (*commit_delta_rule)(const DeltaRuleCache&, const Path&, Pool&);
  void (*state_space)(const StateSpace&, const Tree&, const float* reads, float* out, Pool&);
  void (*commit_state_space)(const StateSpace&, const Path&, Pool&);
  void (*log_normalizer)(const Rows&, const float* logits, float* out, Pool&);
  void (*top_k)(const Rows&, const float* values, int64_t k, float* top, int32_t* ids, Pool&);
  void (*smallest_cover)(const Rows&, const float* gaps, const int32_t* weights,
                         const int32_t* needed, float* out, Pool&);
  void (*gumbel)(const Rows&, const uint32_t* keys, float* out, Pool&);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace specdec
