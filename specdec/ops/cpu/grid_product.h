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

  struct Run {
    float scale, total;
    int32_t start;  // It takes `centre_` off every byte.
  };

  // Here a strip is a whole block.
  struct Strip {
    int8_t values[kBlock];
    Run runs[kMostRuns];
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
    const int bytes = (grid_.header_lines + inputs / kGroup * grid_.bits) * kPanel * 4;
    Prefetcher ahead(next, 1);
    Expanded w;
    is_stepped_ ? expand_steps(block.weights, w) : expand_scales(block.weights, inputs, w);
    if constexpr (kHasUnsignedDot) {
      if (folds_ && block.rows <= FewTiles::kMaxRows) {
        ahead.step = bytes / (inputs / kGroup * kFetchingQuads * kPanel / kLanes) + 1;
        return multiply_few(block, inputs, w, ahead);
      }
    }
    // The next block is fetched at an even pace. Expanding takes about as long as two rows.
    const int early = block.rows == 1 ? bytes : bytes * 2 / (2 + static_cast<int>(block.rows));
    ahead.step = early / (inputs / kGroup * grid_.bits * 4) + 1;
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
      (this->*tile)(w, block, row, column, inputs, ahead);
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

  // One tile that holds all the rows unpacks a stepped block itself, between its products.
  struct FewTiles : Tiles {
    static constexpr int kMaxRows = 8;
    static constexpr int vectors(int rows) { return rows <= 2 ? 4 : 2; }
  };
  static constexpr int kFetchingQuads = 6;

  struct alignas(kCacheLine) Expanded {
    uint32_t bytes[kBlock / 4][kPanel];
    float scales[kMostRuns][kPanel], offsets[kMostRuns][kPanel];
    uint32_t steps[2][kPanel], shifts[2][kPanel];  // A byte for each even group, and each odd one.
  };

  // Levels so near their centre that a run ends within two sums of 16 bits, which may wrap around
  // on the way; unsigned bytes; and signed ones.
  enum class Dot { kShort, kPlain, kSigned };

  static constexpr int fetches_per_line(int rows) {
    return kHasUnsignedDot ? (rows <= 4 ? 3 : 2) : (rows <= 2 ? 2 : 1);
  }

  static INLINE void fetch(Prefetcher& ahead) { ahead.advance<kCacheLine / sizeof(Words)>(); }

  using Multiply = void (GridProduct::*)(const Expanded&, const Block<Strip>&, int64_t, int, int,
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

  template <int Length>
  INLINE void encode_strip(const float* x, Strip& strip) const {
    int32_t levels[kBlock];
    for (int run = 0; run < kBlock / Length; ++run, x += Length) {
      const auto size = [&](int v) { return magnitude(load(x + v * kLanes)); };
      const float peak = max_lanes(fold_vectors<Length / kLanes>(size, max<Floats>));
      const float scale = max(peak, 1e-30f) * (1.f / 127), inverse = 1 / scale;
      Floats totals{};
      UNROLL for (int i = 0; i < Length; i += kLanes) {
        const Floats rounded = round_even(load(x + i) * inverse);
        totals += rounded;
        store(levels + run * Length + i, to_ints(rounded));
      }
      const float total = sum_lanes(totals);
      const bool finite = total == total;
      strip.runs[run] = {finite ? scale : total, total, finite ? start_of(totals, total) : 0};
    }
    for (int i = 0; i < kBlock; ++i) strip.values[i] = levels[i];
  }

  INLINE int32_t start_of(Floats totals, int32_t total) const {
    if (!is_short_) return -centre_ * total;
    int32_t low = 0;  // Of each word's first two inputs.
    UNROLL for (int i = 0; i < kLanes; i += 4) low += totals[i] + totals[i + 1];
    return static_cast<uint32_t>(-centre_ * (total - low)) << 16 | (-centre_ * low & 0xffff);
  }

  // One group's byte, in each of a word's bytes that `Where` has a 1 in.
  template <uint32_t Where>
  static INLINE Words spread(const uint32_t (&bytes)[2][kPanel], int group, int column) {
    const Words four = load<Words>(bytes[group % 2] + column);
#if defined(SPECDEC_AVX512)
    constexpr Words kFirst = Words{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * Where;
    const Words from = (kFirst | (0x01010101u - Where) << 7) + group / 2 * Where;
    return (Words)_mm512_shuffle_epi8((__m512i)four, (__m512i)from);
#else
    return (four >> group / 2 * 8 & 255u) * Where;
#endif
  }

  INLINE void expand_steps(const uint32_t* header, Expanded& to) const {
    constexpr uint32_t kOnes = 0x01010101u;
    for (int n = 0; n < kPanel; n += kLanes) {
      const Words first = load<Words>(header + n), pairs = (first & 255u) | (first & 0xff00u) << 8;
      const Words low = (pairs & 15 * kOnes) | (pairs << 4 & 15 * kOnes);
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const Words steps = load<Words>(header + kPanel + n) >> 4 * odd & 15 * kOnes;
        const Words high = load<Words>(header + 2 * kPanel + n) >> 4 * odd & 15 * kOnes;
        store(to.steps[odd] + n, steps + kOnes);
        store(to.shifts[odd] + n, high << 4 | (low >> 2 * odd & 3 * kOnes) << 2);
      }
      const Floats scale = high_bfloat16(first);
      if (folds_) {
        for (int run = 0; run < kBlock / kFoldedRun; ++run) store(to.scales[run] + n, scale);
        continue;
      }
      UNROLL for (int g = 0; g < kBlock / kGroup; ++g) {
        const Floats step = to_floats((Ints)spread<1>(to.steps, g, n));
        const Floats shift = to_floats((Ints)spread<1>(to.shifts, g, n) - 128);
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

  // One vector of one group's levels.
  template <int Bits, bool Folds>
  struct Levels {
    const uint32_t* lines;
    Words steps, shifts;

    static INLINE Levels at(const uint32_t* lines, const Expanded& w, int group, int column) {
      if (!Folds) return {lines + column, Words{}, Words{}};
      return {lines + column, spread<0x00010001u>(w.steps, group, column),
              spread<0x01010101u>(w.shifts, group, column)};
    }

    // The bytes of the inputs 4 * quad to 4 * quad + 3.
    INLINE Words operator()(int quad) const {
      Words bytes = plane<8>(quad) | plane<4>(quad) | plane<2>(quad) | plane<1>(quad);
      // The quantizer keeps each result within its byte.
      if (Folds) bytes = (Words)((UnsignedShorts)bytes * (UnsignedShorts)steps) + shifts;
      return Bits == 8 && !kHasUnsignedDot ? bytes ^ 0x80808080u : bytes;
    }

    template <int Width>
    INLINE Words plane(int quad) const {
      if constexpr (Bits & Width) {
        constexpr int kBelow = Bits & ~(2 * Width - 1);  // The bits and lines of the wider planes.
        constexpr uint32_t kMask = ((1u << Width) - 1) * 0x01010101u << kBelow;
        const Words line = load<Words>(lines + (kBelow + quad * Width / 8) * kPanel);
        const int right = quad * Width % 8 - kBelow;
        return (right >= 0 ? line >> right : line << -right) & kMask;
      }
      return Words{};
    }
  };

  // Calls use(group, column, levels) for each vector of a block.
  template <int Bits, bool Folds, typename Use>
  __attribute__((noinline)) void unpack(const uint32_t* header, int inputs, const Expanded& w,
                                        Prefetcher& prefetcher, const Use use) const {
    Prefetcher ahead = prefetcher;
    const uint32_t* lines = header + grid_.header_lines * kPanel;
    for (int g = 0; g < inputs / kGroup; ++g, lines += Bits * kPanel) {
      NO_UNROLL for (int n = 0; n < kPanel; n += kLanes) {
        if (n * 4 % kCacheLine == 0) {
          UNROLL for (int i = 0; i < Bits; ++i) fetch(ahead);
        }
        use(g, n, Levels<Bits, Folds>::at(lines, w, g, n));
      }
    }
    prefetcher = ahead;
  }

  // Expands the levels. A single row has nobody to share them with, so it is multiplied at once.
  template <int Bits, bool Folds>
  INLINE void read_levels(const Block<Strip>& block, int inputs, Expanded& to,
                          Prefetcher& ahead) const {
    if (Folds || block.rows > 1) {
      const auto keep = [&to](int g, int n, const auto& levels) INLINE_LAMBDA {
        Words bytes[8];
        UNROLL for (int quad = 0; quad < 8; ++quad) bytes[quad] = levels(quad);
        UNROLL for (int quad = 0; quad < 8; ++quad) store(to.bytes[8 * g + quad] + n, bytes[quad]);
      };
      return unpack<Bits, Folds>(block.weights, inputs, to, ahead, keep);
    }
    if constexpr (kSplitsSums && Bits < 8) {
      if (is_short_) return multiply_row<Bits, Dot::kShort>(block, inputs, to, ahead);
    }
    constexpr Dot kDot = Bits == 8 && !kHasUnsignedDot ? Dot::kSigned : Dot::kPlain;
    multiply_row<Bits, kDot>(block, inputs, to, ahead);
  }

  template <int Bits, Dot D>
  INLINE void multiply_row(const Block<Strip>& block, int inputs, const Expanded& w,
                           Prefetcher& ahead) const {
    if (block.fresh) __builtin_memset(block.sums, 0, kPanel * sizeof(float));
    const auto add = [&w, &x = *block.x, sums = block.sums, is_halved = run_ < kGroup,
                      has_offsets = has_offsets_](int g, int n, const auto& levels) INLINE_LAMBDA {
      int run = g << is_halved;
      Ints sum = splat_int(x.runs[run].start);
      UNROLL for (int quad = 0; quad < 8; ++quad) {
        if (quad == 4 && is_halved) {
          store(sums + n, added<D>(load(sums + n), sum, w, run, n, x.runs[run], has_offsets));
          sum = splat_int(x.runs[++run].start);
        }
        sum = dot<D>(sum, levels(quad), splat_int(load<int32_t>(x.values + g * kGroup + 4 * quad)));
      }
      store(sums + n, added<D>(load(sums + n), sum, w, run, n, x.runs[run], has_offsets));
    };
    unpack<Bits, false>(block.weights, inputs, w, ahead, add);
  }

  template <Dot D>
  static INLINE Floats added(Floats before, Ints sum, const Expanded& w, int run, int column,
                             const Run& x, bool has_offsets) {
    if (D == Dot::kShort) sum = add_halves(sum);
    Floats term = to_floats(sum) * load(w.scales[run] + column);
    if (has_offsets) term = fma(load(w.offsets[run] + column), splat(x.total), term);
    return fma(term, splat(x.scale), before);
  }

  template <int Rows, int Vectors>
  static INLINE void begin_run(Ints (&dots)[Rows][Vectors], const Strip* x, int run) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints start = splat_int(x[r].runs[run].start);
      UNROLL for (Ints& sum : dots[r]) sum = start;
    }
  }

  template <Dot D, int Rows, int Vectors>
  static INLINE void add_quad(Ints (&dots)[Rows][Vectors], const Strip* x, int k,
                              const Words (&held)[Vectors]) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints four = splat_int(load<int32_t>(x[r].values + k));
      UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = dot<D>(dots[r][v], held[v], four);
    }
  }

  template <Dot D, bool HasOffsets, int Rows, int Vectors>
  static INLINE void end_run(const Ints (&dots)[Rows][Vectors], const Strip* x, int run,
                             const Expanded& w, int column, float* sums, bool fresh) {
    alignas(kCacheLine) static constexpr float kZeros[FewTiles::kMaxRows * kPanel] = {};
    const float* before = fresh && run == 0 ? kZeros : sums;
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Expanded& floats = *reloaded(&w);
      const Run own = x[r].runs[run];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const int i = v * kLanes, at = r * kPanel + i;
        store(sums + at,
              added<D>(load(before + at), dots[r][v], floats, run, column + i, own, HasOffsets));
      }
    }
  }

  template <int Rows, int Vectors, Dot D, bool HasOffsets>
  __attribute__((noinline)) void multiply_tile(const Expanded& w, const Block<Strip>& block,
                                               int64_t row, int column, int inputs,
                                               Prefetcher& prefetcher) const {
    constexpr int kFetches = fetches_per_line(Rows);
    Prefetcher ahead = prefetcher;
    float* const sums = block.sums + row * kPanel + column;
    const Strip* const x = block.x + row;
    const bool fresh = block.fresh;
    for (int k = 0, run = 0, length = run_; k < inputs; ++run) {
      Ints dots[Rows][Vectors];
      begin_run(dots, x, run);
      const auto add_sixteen = [&]() INLINE_LAMBDA {
        UNROLL for (int line = 0; line < 4; ++line, k += 4) {
          UNROLL for (int i = 0; i < kFetches; ++i) fetch(ahead);
          const uint32_t* bytes = w.bytes[0] + k * (kPanel / 4) + column;
          Words held[Vectors];
          UNROLL for (int v = 0; v < Vectors; ++v) held[v] = load<Words>(bytes + v * kLanes);
          add_quad<D>(dots, x, k, held);
        }
      };
      if constexpr (kHasUnsignedDot) {
        const int end = min(k + length, inputs);
        do add_sixteen();
        while (k < end);
      } else {  // A run is then too short to pay for a loop.
        add_sixteen();
        if (length == kGroup) add_sixteen();
      }
      end_run<D, HasOffsets>(dots, x, run, w, column, reloaded(sums), fresh);
    }
    prefetcher = ahead;
  }

  void multiply_few(const Block<Strip>& block, int inputs, const Expanded& w,
                    Prefetcher& ahead) const {
    for_each_tile<FewTiles>(block.rows, [&](auto shape, int64_t, int column) {
      constexpr int kRows = shape.kRows, kVectors = shape.kVectors;
      const auto tile = grid_.bits == 4   ? unpacking_tile<kRows, kVectors, 4>
                        : grid_.bits == 5 ? unpacking_tile<kRows, kVectors, 5>
                                          : unpacking_tile<kRows, kVectors, 6>;
      tile(w, block, block.weights + grid_.header_lines * kPanel, column, inputs, ahead);
    });
  }

  template <int Rows, int Vectors, int Bits>
  static void unpacking_tile(const Expanded& w, const Block<Strip>& block, const uint32_t* lines,
                             int column, int inputs, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    for (int g = 0, run = 0; g * kGroup < inputs; ++run) {
      Ints dots[Rows][Vectors];
      begin_run(dots, block.x, run);
      const int end = min(g + kFoldedRun / kGroup, inputs / kGroup);
      do {
        Levels<Bits, true> levels[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          levels[v] = Levels<Bits, true>::at(lines, w, g, column + v * kLanes);
        }
        UNROLL for (int quad = 0; quad < 8; ++quad) {
          if (quad < kFetchingQuads) ahead.advance<Vectors>();
          Words held[Vectors];
          UNROLL for (int v = 0; v < Vectors; ++v) held[v] = levels[v](quad);
          add_quad<Dot::kPlain>(dots, block.x, g * kGroup + 4 * quad, held);
        }
        lines += Bits * kPanel;
      } while (++g < end);
      end_run<Dot::kPlain, false>(dots, block.x, run, w, column, block.sums + column, block.fresh);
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
