// The inner loops of `linear` for grids, whatever their bits and scales. kernels.h has the layout.
//
// A block is first expanded, in the first-level cache, to a byte for each weight and to floats for
// each run: the inputs whose products share an integer sum. One product then serves every grid, and
// the rows of a wide pass share the cost of unpacking.
#pragma once

#include "entries.h"
#include "products.h"

namespace specdec {
namespace {

#if defined(SPECDEC_AVX512)
constexpr bool kHasUnsignedDot = true;  // Of four bytes, with no narrower sum on the way.
#else
constexpr bool kHasUnsignedDot = false;
#endif

class GridProduct {
 public:
  static constexpr Format kFormat = Format::kGrid;
  static constexpr int kBlockStrips = 1;
  static constexpr int kMostRuns = kBlock / 16;

  // Here a strip is a whole block.
  struct Strip {
    int8_t values[kBlock];
    float scales[kMostRuns], totals[kMostRuns];
    int32_t starts[kMostRuns];  // They take `centre_` off every byte.
  };

  explicit GridProduct(const Linear& op)
      : grid_(op.grid),
        is_stepped_(op.format == Format::kStepped),
        folds_(is_stepped_ && kHasUnsignedDot),
        is_signed_(grid_.bits == 8 && !kHasUnsignedDot),
        has_offsets_(is_stepped_ ? !folds_ : grid_.has_bases),
        run_(folds_ ? kFoldedRun : min(grid_.group, kGroup)),
        centre_(folds_         ? 128
                : is_signed_   ? 0
                : has_offsets_ ? 1 << (grid_.bits - 1)
                               : grid_.zero),
        is_short_(kSplitsSums && max(centre_, (1 << grid_.bits) - 1 - centre_) * run_ <= 512) {}

  void encode(const float* x, int64_t strips, Strip* to, int64_t stride) const {
    for (int64_t s = 0; s < strips; ++s, x += kBlock, to += stride) {
      run_ == 16       ? encode_strip<16>(x, *to)
      : run_ == kGroup ? encode_strip<kGroup>(x, *to)
                       : encode_strip<kFoldedRun>(x, *to);
    }
  }

  static INLINE void rescale(float*, const Strip&, const uint32_t*) {}

  // `inputs` is less than kBlock only at the end of a panel.
  void multiply(const Block<Strip>& block, int inputs, const uint32_t* next) const {
    // The next block is fetched at an even pace. Expanding takes about as long as two rows.
    const int bytes = (grid_.header_lines + inputs / kGroup * grid_.bits) * kPanel * 4;
    const int early = block.rows == 1 ? bytes : bytes * 2 / (2 + static_cast<int>(block.rows));
    Prefetcher ahead(next, 1);
    ahead.step = early / (inputs / kGroup * grid_.bits * 4) + 1;
    Expanded w;
    is_stepped_ ? expand_steps(block.weights, inputs, w) : expand_scales(block.weights, inputs, w);
    if (block.fresh) __builtin_memset(block.sums, 0, block.rows * kPanel * sizeof(float));
    switch (grid_.bits + 8 * folds_) {
      case 2: read_levels<2, false>(block, inputs, w, ahead); break;
      case 3: read_levels<3, false>(block, inputs, w, ahead); break;
      case 4: read_levels<4, false>(block, inputs, w, ahead); break;
      case 5: read_levels<5, false>(block, inputs, w, ahead); break;
      case 6: read_levels<6, false>(block, inputs, w, ahead); break;
      case 8: read_levels<8, false>(block, inputs, w, ahead); break;
      case 8 + 4: read_levels<4, kHasUnsignedDot>(block, inputs, w, ahead); break;
      case 8 + 5: read_levels<5, kHasUnsignedDot>(block, inputs, w, ahead); break;
      case 8 + 6: read_levels<6, kHasUnsignedDot>(block, inputs, w, ahead); break;
    }
    if (block.rows == 1) return;
    int fetches = 0;
    for_each_tile<Tiles>(block.rows, [&](auto shape, int64_t, int) {
      fetches += inputs / 4 * fetches_per_line(shape.kRows);
    });
    ahead.step = (bytes - early) / fetches + 1;
    for_each_tile<Tiles>(block.rows, [&](auto shape, int64_t row, int column) {
      const auto tile = tile_for<shape.kRows, shape.kVectors>();
      (this->*tile)(w, block.x + row, inputs, column, block.sums + row * kPanel + column, ahead);
    });
  }

 private:
  // With its steps and shifts folded into the bytes, a stepped block has one scale. This much of it
  // shares a scale of the activations.
  static constexpr int kFoldedRun = 128;

  struct Tiles {
    static constexpr int kMaxRows = kRegisters == 32 ? 6 : 4;
    static constexpr int vectors(int rows) {
      return kHasUnsignedDot || rows <= 2 || (kRegisters == 32 && rows <= 4) ? 4 : 2;
    }
    static constexpr int height(int even) { return even; }
  };

  struct alignas(kCacheLine) Expanded {
    uint32_t bytes[kBlock / 4][kPanel];
    float scales[kMostRuns][kPanel], offsets[kMostRuns][kPanel];
  };

  // Levels so near their centre that a run ends within two sums of 16 bits, which may wrap around
  // on the way; unsigned bytes; and signed ones.
  enum class Dot { kShort, kPlain, kSigned };

  static constexpr int fetches_per_line(int rows) { return kHasUnsignedDot && rows <= 4 ? 3 : 2; }

  static INLINE void fetch(Prefetcher& ahead) { ahead.advance<kCacheLine / sizeof(Words)>(); }

  using Multiply = void (GridProduct::*)(const Expanded&, const Strip*, int, int, float*,
                                         Prefetcher&) const;

  template <Dot D>
  static INLINE Ints dot(Ints sum, Words w, Ints x) {
#if defined(SPECDEC_AVX2)
    const __m256i a = (__m256i)w, b = (__m256i)x;
    const __m256i pairs = D == Dot::kSigned
                              ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
                              : _mm256_maddubs_epi16(a, b);
    sum = D == Dot::kShort ? (Ints)((UnsignedShorts)sum + (UnsignedShorts)pairs)
                           : sum + add_halves((Ints)pairs);
    asm volatile("" : "+x"(sum));  // Or GCC reorders the sums, and spills them.
    return sum;
#else
    return D == Dot::kShort ? dot_levels(sum, w, x) : dot_int8(sum, {w}, x);
#endif
  }

  template <int Rows, int Vectors, Dot D = Dot::kPlain>
  INLINE Multiply tile_for() const {
    if constexpr (D == Dot::kPlain && !kHasUnsignedDot) {
      if (is_short_) return tile_for<Rows, Vectors, Dot::kShort>();
      if (is_signed_) return tile_for<Rows, Vectors, Dot::kSigned>();
    }
    return has_offsets_ ? &GridProduct::multiply_tile<Rows, Vectors, D, true>
                        : &GridProduct::multiply_tile<Rows, Vectors, D, false>;
  }

  template <int Run>
  INLINE void encode_strip(const float* x, Strip& strip) const {
    int32_t levels[kBlock];
    for (int run = 0; run < kBlock / Run; ++run, x += Run) {
      const auto size = [&](int v) { return magnitude(load(x + v * kLanes)); };
      const float peak = max_lanes(fold_vectors<Run / kLanes>(size, max<Floats>));
      const float scale = max(peak, 1e-30f) * (1.f / 127), inverse = 1 / scale;
      Floats totals{};
      UNROLL for (int i = 0; i < Run; i += kLanes) {
        const Floats rounded = round_even(load(x + i) * inverse);
        totals += rounded;
        store(levels + run * Run + i, to_ints(rounded));
      }
      const float total = sum_lanes(totals);
      const bool finite = total == total;
      strip.scales[run] = finite ? scale : total;
      strip.totals[run] = total;
      strip.starts[run] = finite ? start_of(totals, total) : 0;
    }
    for (int i = 0; i < kBlock; ++i) strip.values[i] = levels[i];
  }

  INLINE int32_t start_of(Floats totals, int32_t total) const {
    if (!is_short_) return -centre_ * total;
    int32_t low = 0;  // Of each word's first two inputs.
    UNROLL for (int i = 0; i < kLanes; i += 4) low += totals[i] + totals[i + 1];
    return static_cast<uint32_t>(-centre_ * (total - low)) << 16 | (-centre_ * low & 0xffff);
  }

  static INLINE Words step_of(const uint32_t* header, int group) {
    return (load<Words>(header + kPanel) >> 4 * group & 15u) + 1u;
  }

  static INLINE Words shift_of(const uint32_t* header, int group) {
    const Words high = load<Words>(header + 2 * kPanel) >> 4 * group & 15u;
    return high << 4 | (load<Words>(header) >> 2 * group & 3u) << 2;
  }

  INLINE void expand_steps(const uint32_t* header, int inputs, Expanded& to) const {
    for (int n = 0; n < kPanel; n += kLanes) {
      const Floats scale = high_bfloat16(load<Words>(header + n));
      if (folds_) {
        for (int run = 0; run < kBlock / kFoldedRun; ++run) store(to.scales[run] + n, scale);
        continue;
      }
      for (int g = 0; g < inputs / kGroup; ++g) {
        const Floats step = to_floats((Ints)step_of(header + n, g));
        const Floats shift = to_floats((Ints)shift_of(header + n, g) - 128);
        store(to.scales[g] + n, scale * step);
        store(to.offsets[g] + n, scale * fma(step, splat(centre_), shift));
      }
    }
  }

  INLINE void expand_scales(const uint32_t* header, int inputs, Expanded& to) const {
    const Grid grid = grid_;
    const int span_shift = __builtin_ctz(grid.span), group_shift = __builtin_ctz(grid.group);
    const int byte_lines = divide_up(kBlock >> group_shift, 4), each = 1 + grid.has_bases;
    const uint32_t* shifts = header + (grid.header_lines - byte_lines) * kPanel;
    const uint32_t* steps = shifts - grid.has_shifts * byte_lines * kPanel;
    const auto number = [&](int i, int n) INLINE_LAMBDA {
      if (grid.is_wide) return load(header + i * kPanel + n);
      const Words half = load<Words>(header + (i >> 1) * kPanel + n) >> 16 * (i & 1);
      return widen_float16(__builtin_convertvector(half, Halves));
    };
    const auto byte = [&](const uint32_t* lines, int i, int n) INLINE_LAMBDA {
      const Words four = load<Words>(lines + (i >> 2) * kPanel + n);
      return to_floats((Ints)(four << (24 - 8 * (i & 3))) >> 24);
    };
    const int length = run_;
    const Floats rest = splat(is_signed_ ? 0 : centre_ - grid.zero);
    for (int n = 0; n < kPanel; n += kLanes) {
      Floats scale{}, base{};
      for (int k = 0, run = 0; k < inputs; k += length, ++run) {
        if ((k & (grid.span - 1)) == 0) {
          scale = number((k >> span_shift) * each, n);
          if (grid.has_bases) base = number((k >> span_shift) * each + 1, n);
        }
        const int g = k >> group_shift;
        const Floats unit = grid.has_steps ? scale * byte(steps, g, n) : scale;
        store(to.scales[run] + n, unit);
        if (!grid.has_bases) continue;
        const Floats offset = grid.has_shifts ? base * byte(shifts, g, n) : base;
        store(to.offsets[run] + n, fma(unit, rest, offset));
      }
    }
  }

  // The bits that one plane adds to the levels of a group's inputs 4 * quad to 4 * quad + 3.
  template <int Bits, int Width>
  static INLINE Words plane(const Words (&lines)[Bits], int quad) {
    if constexpr (Bits & Width) {
      constexpr int kBelow = Bits & ~(2 * Width - 1);  // The bits and lines of the wider planes.
      constexpr uint32_t kMask = ((1u << Width) - 1) * 0x01010101u << kBelow;
      const Words line = lines[kBelow + quad * Width / 8];
      const int right = quad * Width % 8 - kBelow;
      return (right >= 0 ? line >> right : line << -right) & kMask;
    }
    return Words{};
  }

  // Calls use(group, column, bytes) for each vector of a block. bytes(quad) unpacks four inputs.
  template <int Bits, bool Folds, typename Use>
  __attribute__((noinline)) void unpack(const uint32_t* header, int inputs, Prefetcher& prefetcher,
                                        const Use use) const {
    Prefetcher ahead = prefetcher;
    const uint32_t* w = header + grid_.header_lines * kPanel;
    for (int g = 0; g < inputs / kGroup; ++g, w += Bits * kPanel) {
      NO_UNROLL for (int n = 0; n < kPanel; n += kLanes) {
        Words lines[Bits], steps{}, shifts{};
        UNROLL for (int i = 0; i < Bits; ++i) lines[i] = load<Words>(w + i * kPanel + n);
        if (n * 4 % kCacheLine == 0) {
          UNROLL for (int i = 0; i < Bits; ++i) fetch(ahead);
        }
        if (Folds) {
          steps = step_of(header + n, g), steps |= steps << 16;
          shifts = shift_of(header + n, g) * 0x01010101u;
        }
        use(g, n, [&](int quad) INLINE_LAMBDA {
          Words bytes = plane<Bits, 8>(lines, quad) | plane<Bits, 4>(lines, quad) |
                        plane<Bits, 2>(lines, quad) | plane<Bits, 1>(lines, quad);
          // The quantizer keeps each result within its byte.
          if (Folds) bytes = (Words)((UnsignedShorts)bytes * (UnsignedShorts)steps) + shifts;
          return Bits == 8 && !kHasUnsignedDot ? bytes ^ 0x80808080u : bytes;
        });
      }
    }
    prefetcher = ahead;
  }

  // Expands the levels. A single row has nobody to share them with, so it is multiplied at once.
  template <int Bits, bool Folds>
  INLINE void read_levels(const Block<Strip>& block, int inputs, Expanded& to,
                          Prefetcher& ahead) const {
    if (block.rows > 1) {
      const auto keep = [&to](int g, int n, const auto& bytes) INLINE_LAMBDA {
        UNROLL for (int quad = 0; quad < 8; ++quad) store(to.bytes[8 * g + quad] + n, bytes(quad));
      };
      return unpack<Bits, Folds>(block.weights, inputs, ahead, keep);
    }
    if constexpr (kSplitsSums && Bits < 8) {
      if (is_short_) return multiply_row<Bits, Folds, Dot::kShort>(block, inputs, to, ahead);
    }
    constexpr Dot kDot = Bits == 8 && !kHasUnsignedDot ? Dot::kSigned : Dot::kPlain;
    multiply_row<Bits, Folds, kDot>(block, inputs, to, ahead);
  }

  template <int Bits, bool Folds, Dot D>
  INLINE void multiply_row(const Block<Strip>& block, int inputs, const Expanded& w,
                           Prefetcher& ahead) const {
    Ints open[kPanel / kLanes];  // The sums of a run that spans several groups.
    const auto add = [&open, &w, &x = *block.x, sums = block.sums, inputs, length = run_,
                      has_offsets = has_offsets_](int g, int n, const auto& bytes) INLINE_LAMBDA {
      const bool is_halved = !Folds && length < kGroup;
      int run = Folds ? g / (kFoldedRun / kGroup) : g << is_halved;
      const bool begins = !Folds || g * kGroup % kFoldedRun == 0;
      Ints sum = begins ? splat_int(x.starts[run]) : open[n / kLanes];
      UNROLL for (int quad = 0; quad < 8; ++quad) {
        if (quad == 4 && is_halved) {
          add_run<D>(sum, w, run, n, x.scales[run], x.totals[run], has_offsets, sums + n);
          sum = splat_int(x.starts[++run]);
        }
        sum = dot<D>(sum, bytes(quad), splat_int(load<int32_t>(x.values + g * kGroup + 4 * quad)));
      }
      const int end = (g + 1) * kGroup;
      if (Folds && end % kFoldedRun && end < inputs) return void(open[n / kLanes] = sum);
      add_run<D>(sum, w, run, n, x.scales[run], x.totals[run], !Folds && has_offsets, sums + n);
    };
    unpack<Bits, Folds>(block.weights, inputs, ahead, add);
  }

  template <Dot D>
  static INLINE void add_run(Ints sum, const Expanded& w, int run, int column, float scale,
                             float total, bool has_offsets, float* to) {
    if (D == Dot::kShort) sum = add_halves(sum);
    Floats term = to_floats(sum) * load(w.scales[run] + column);
    if (has_offsets) term = fma(load(w.offsets[run] + column), splat(total), term);
    store(to, fma(term, splat(scale), load(to)));
  }

  template <int Rows, int Vectors, Dot D, bool HasOffsets>
  __attribute__((noinline)) void multiply_tile(const Expanded& w, const Strip* x, int inputs,
                                               int column, float* sums,
                                               Prefetcher& prefetcher) const {
    constexpr int kFetches = fetches_per_line(Rows);
    Prefetcher ahead = prefetcher;
    const int length = run_;
    for (int k = 0, run = 0; k < inputs; ++run) {
      Ints dots[Rows][Vectors];
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints start = splat_int(x[r].starts[run]);
        UNROLL for (Ints& sum : dots[r]) sum = start;
      }
      const int end = min(k + length, inputs);
      do {
        UNROLL for (int line = 0; line < 4; ++line, k += 4) {
          UNROLL for (int i = 0; i < kFetches; ++i) fetch(ahead);
          Words held[Vectors];
          const uint32_t* bytes = w.bytes[0] + k * (kPanel / 4) + column;
          UNROLL for (int v = 0; v < Vectors; ++v) held[v] = load<Words>(bytes + v * kLanes);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Ints four = splat_int(load<int32_t>(x[r].values + k));
            UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = dot<D>(dots[r][v], held[v], four);
          }
        }
      } while (k < end);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Expanded& floats = *reloaded(&w);
        float* totals = reloaded(sums) + r * kPanel;
        const float scale = x[r].scales[run], total = x[r].totals[run];
        UNROLL for (int i = 0; i < Vectors * kLanes; i += kLanes) {
          add_run<D>(dots[r][i / kLanes], floats, run, column + i, scale, total, HasOffsets,
                     totals + i);
        }
      }
    }
    prefetcher = ahead;
  }

  const Grid grid_;
  const bool is_stepped_, folds_, is_signed_, has_offsets_;
  const int run_, centre_;
  const bool is_short_;
};

}  // namespace
}  // namespace specdec
