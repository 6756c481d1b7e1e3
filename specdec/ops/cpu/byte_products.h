// The inner loops of `linear` for int8 weights, whose activations are rounded to bytes.
#pragma once

#include "products.h"

namespace specdec {
namespace {

struct ByteProduct {
  static constexpr Format kFormat = Format::kInt8;
  static constexpr int kBlockStrips = 3;
  static constexpr int kGroups = kStrip / kGroup;

  struct Tiles {
    static constexpr int kMaxRows = kRegisters == 32 ? 6 : 4;
    static constexpr int vectors(int rows) { return rows <= (kRegisters == 32 ? 3 : 1) ? 4 : 2; }
    static constexpr int height(int even) { return even; }
  };

  // Memory is the limit here, and it streams best when a tile reads whole lines.
  struct FewTiles : Tiles {
    static constexpr int vectors(int rows) { return kRegisters == 32 ? 4 : Tiles::vectors(rows); }
  };

  struct Strip {
    int8_t values[kStrip];
    float scales[kGroups];
    int32_t starts[kGroups];  // They cancel the weights' offset.
  };

  static void encode(const float* x, int64_t strips, Strip* to, int64_t stride) {
    for (int64_t s = 0; s < strips; ++s) encode_strip(x + s * kStrip, to[s * stride]);
  }

  static INLINE void rescale(float*, const Strip&, const uint32_t*) {}

  template <int Rows, int Vectors>
  static __attribute__((noinline)) void multiply(const Block<Strip>& block, int64_t row, int column,
                                                 Prefetcher& prefetcher) {
    // The float sums stay in memory if the integer ones leave no room for them.
    constexpr bool kHoldsSums = 2 * Rows * Vectors + 8 <= kRegisters;
    float* sums = block.sums + row * kPanel + column;
    Tile<Rows, Vectors> tile(sums, kPanel, block.fresh);
    if (!kHoldsSums && block.fresh) tile.save(sums, kPanel);
    Prefetcher ahead = prefetcher;
    const uint32_t* w = block.weights + column;
    const Strip* x = block.x + row;
    for (int64_t s = block.strips, rows = block.rows; s > 0; --s, x += rows) {
      const uint32_t* scales = w;
      w += kPanel;
      ahead.advance<Vectors, true>();
      NO_UNROLL for (int g = 0; g < kGroups; ++g, w += kGroup / kLineInputs * kPanel) {
        Ints dots[Rows][Vectors];
        sum_group(dots, x, g, w, ahead);
        sums = reloaded(sums);
        scale_group(dots, x, g, reloaded(scales), [&](int r, int v, Floats a, Floats b) {
          float* sum = sums + r * kPanel + v * kLanes;
          kHoldsSums ? accumulate(tile.sums[r][v], a, b) : store(sum, fma(a, b, load(sum)));
        });
      }
    }
    if (kHoldsSums) tile.save(sums, kPanel);
    prefetcher = ahead;
  }

 private:
  static constexpr int kLineInputs = 4;

  static INLINE void encode_strip(const float* x, Strip& strip) {
    int32_t levels[kStrip];
    UNROLL for (int g = 0; g < kGroups; ++g, x += kGroup) {
      const auto size = [&](int v) { return magnitude(load(x + v * kLanes)); };
      const float peak = max_lanes(fold_vectors<kGroup / kLanes>(size, max<Floats>));
      const float scale = max(peak, 1e-30f) * (1.f / 127), inverse = 1 / scale;
      Floats total{};
      UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Floats rounded = round_even(load(x + i) * inverse);
        total += rounded;
        store(levels + g * kGroup + i, to_ints(rounded));
      }
      const float sum = sum_lanes(total);
      const bool finite = sum == sum;
      strip.scales[g] = finite ? scale : sum;
      strip.starts[g] = finite ? -kInt8Offset * static_cast<int32_t>(sum) : 0;
    }
    for (int i = 0; i < kStrip; ++i) strip.values[i] = levels[i];
  }

  template <int Rows, int Vectors>
  static INLINE void sum_group(Ints (&dots)[Rows][Vectors], const Strip* x, int g,
                               const uint32_t* w, Prefetcher& ahead) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (Ints& dot : dots[r]) dot = splat_int(x[r].starts[g]);
    }
    const auto add_line = [&](int k) INLINE_LAMBDA {
      ahead.advance<Vectors, true>();
      add_int8(dots, x, g * kGroup + k, w);
      w += kPanel;
    };
    if constexpr (kRegisters == 32) {
      UNROLL for (int k = 0; k < kGroup; k += kLineInputs) add_line(k);
    } else {
      NO_UNROLL for (int k = 0; k < kGroup; k += kLineInputs) add_line(k);
    }
  }

  template <int Rows, int Vectors>
  static INLINE void add_int8(Ints (&dots)[Rows][Vectors], const Strip* x, int k,
                              const uint32_t* w) {
    Int8Weights held[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      held[v] = Int8Weights::from(load<Words>(w + v * kLanes));
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints four = splat_int(load<int32_t>(x[r].values + k));
      UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = dot_int8(dots[r][v], held[v], four);
    }
  }

  // Calls add(row, vector, a, b) with the two factors of each term.
  template <int Rows, int Vectors, typename Add>
  static INLINE void scale_group(const Ints (&dots)[Rows][Vectors], const Strip* x, int g,
                                 const uint32_t* scale_line, const Add& add) {
    Floats scales[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      scales[v] = low_bfloat16(load<Words>(scale_line + v * kLanes) >> 16 * g);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(x[r].scales[g]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        add(r, v, to_floats(dots[r][v]) * scale, scales[v]);
      }
    }
  }
};

}  // namespace
}  // namespace specdec
