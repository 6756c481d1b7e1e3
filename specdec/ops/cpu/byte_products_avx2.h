// The inner loops of `linear` for int8 weights with AVX2, which has no sum of four byte
// products. It has `maddubs`, which adds two in 16 bits, and `madd`, which widens and adds two such
// sums. Both take a multiplier, so the fewer of the second the better.
//
// A run is the 4 inputs whose products share a 16-bit sum: the first or the second pair of bytes in
// two consecutive words. Each run of activations has its own scale, just large enough that its sum
// fits. That scale is a whole multiple of the row's unit, so `madd` applies it for nothing.
#pragma once

#include "products.h"

namespace specdec {
namespace {

struct ByteProduct {
  static constexpr Format kFormat = Format::kInt8;
  static constexpr int kBlockStrips = 3;
  static constexpr int kGroups = kStrip / kGroup;

  struct Tiles {
    static constexpr int kMaxRows = 4;
    static constexpr int vectors(int rows) { return rows == 1 ? 8 : rows == 2 ? 4 : 2; }
    static constexpr int height(int even) { return even; }
  };
  using FewTiles = Tiles;

  struct Group {
    int32_t values[kGroup / 4];  // Four signed bytes each.
    int32_t scales[kGroup / 8];  // Two 16-bit numbers of units each.
    int32_t correction;          // It cancels the weights' offset.
  };

  struct Strip {
    Group groups[kGroups];
    float unit;  // Set only in a row's first strip.
  };

  static void encode(const float* x, int64_t strips, Strip* to, int64_t stride) {
    Floats peaks{}, spoiled{};
    for (int64_t s = 0; s < strips; ++s) {
      const auto size = [&](int v) { return magnitude(load(x + s * kStrip + v * kLanes)); };
      const auto zero = [&](int v) { return size(v) * 0.f; };  // NaN unless it is finite.
      peaks = max(peaks, fold_vectors<kStrip / kLanes>(size, max<Floats>));
      spoiled += fold_vectors<kStrip / kLanes>(zero, plus<Floats>);
    }
    const float to_units = kPeakUnits / max(max_lanes(peaks), 1e-30f);
    to->unit = 1 / to_units + sum_lanes(spoiled);
    for (int64_t s = 0; s < strips; ++s, to += stride) {
      UNROLL for (Group& group : to->groups) encode_group(x, to_units, group), x += kGroup;
    }
  }

  static INLINE void rescale(float* sums, const Strip& first, const uint32_t*) {
    const Floats unit = splat(first.unit);
    UNROLL for (int i = 0; i < kPanel; i += kLanes) store(sums + i, load(sums + i) * unit);
  }

  template <int Rows, int Vectors>
  static __attribute__((noinline)) void multiply(const Block<Strip>& block, int64_t row, int column,
                                                 Prefetcher& prefetcher) {
    float* sums = block.sums + row * kPanel + column;
    if (block.fresh) Tile<Rows, Vectors>(sums, kPanel, true).save(sums, kPanel);
    Prefetcher ahead = prefetcher;
    const uint32_t* w = block.weights + column;
    const Strip* x = block.x + row;
    for (int64_t s = block.strips, rows = block.rows; s > 0; --s, x += rows) {
      const uint32_t* scales = w;
      w += kPanel;
      ahead.advance<Vectors>();
      UNROLL for (int g = 0; g < kGroups; ++g, w += 8 * kPanel) {
        Ints dots[Rows][Vectors];
        sum_int8(dots, x, g, w, ahead);
        add_scaled(dots, g, reloaded(scales), reloaded(sums));
      }
    }
    prefetcher = ahead;
  }

 private:
  static constexpr int kOffset = 128;  // It makes the weights unsigned.
  static constexpr uint32_t kSigns = 0x80808080u;
  // The most that a run's size may be, in its own scale. The size is the sum of the
  // positive or of the negative values. Rounding adds at most 2, and 128 * 255 fits in 16 bits.
  static constexpr float kRunSize = 126;
  // No scale then exceeds 8,192 units, so the sum of a group of signed weights fits in 32 bits.
  static constexpr float kPeakUnits = 126 * 8190 / 4;

  // For the four vectors of a group, the sums of their eight runs of four.
  static INLINE Floats sum_runs(Floats a, Floats b, Floats c, Floats d) {
    const Floats first = _mm256_hadd_ps(a, b), second = _mm256_hadd_ps(c, d);
    return _mm256_permute2f128_ps(first, second, 0x21) + _mm256_blend_ps(first, second, 0xf0);
  }

  static INLINE Floats run_sizes(const Floats (&y)[4]) {
    const Floats a = magnitude(y[0]), b = magnitude(y[1]), c = magnitude(y[2]), d = magnitude(y[3]);
    return (sum_runs(a, b, c, d) + magnitude(sum_runs(y[0], y[1], y[2], y[3]))) * .5f;
  }

  static INLINE void encode_group(const float* x, float to_units, Group& to) {
    Floats y[4];
    UNROLL for (int v = 0; v < 4; ++v) y[v] = load(x + v * kLanes) * to_units;
    const __m256i scales = _mm256_cvttps_epi32(run_sizes(y) * (1 / kRunSize) + 1.f);
    const Floats inverses = 1.f / to_floats((Ints)scales);
    __m256i levels[4];
    UNROLL for (int v = 0; v < 4; ++v) {
      const Ints runs = Ints{0, 0, 1, 1, 0, 0, 1, 1} + 2 * v;
      levels[v] = _mm256_cvtps_epi32(y[v] * _mm256_permutevar8x32_ps(inverses, (__m256i)runs));
    }
    const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                              _mm256_packs_epi32(levels[2], levels[3]));
    store(to.values, _mm256_permutevar8x32_epi32(packed, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
    const __m128i narrow =
        _mm_packs_epi32(_mm256_castsi256_si128(scales), _mm256_extracti128_si256(scales, 1));
    store(to.scales, narrow);
    // Each half of `packed` has one pair of every run, in the order of the runs.
    const Ints pairs = maddubs(_mm256_set1_epi8(static_cast<char>(kOffset)), packed);
    const Ints excess = madd(pairs, (Ints)_mm256_broadcastsi128_si256(narrow));
    to.correction = -fold<uint32_t>(excess, [](auto a, auto b) { return a + b; });
  }

  template <typename Unsigned, typename Signed>
  static INLINE Ints maddubs(Unsigned w, Signed x) {
    return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
  }

  static INLINE Ints madd(Ints a, Ints b) {
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  }

  // The statements in assembly keep GCC from reordering the sums, which makes it spill them.
  template <int Rows, int Vectors>
  static INLINE void sum_int8(Ints (&dots)[Rows][Vectors], const Strip* x, int g,
                              const uint32_t* w, Prefetcher& ahead) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = splat_int(x[r].groups[g].correction);
    }
    UNROLL for (int k = 0; k < kGroup; k += 8, w += 2 * kPanel) {
      ahead.advance<2 * Vectors>();
      UNROLL for (int v = 0; v < Vectors; v += 2) {
        // There is no register to keep the constant in.
        const uint32_t signs = *reloaded(&kSigns);
        Words held[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          held[i] = load<Words>(w + i / 2 * kPanel + (v + i % 2) * kLanes) ^ signs;
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Group& group = x[r].groups[g];
          Ints a, b, c, d;
          asm volatile(
              "vpbroadcastd %[first], %[b]; vpbroadcastd %[second], %[d];"
              "vpmaddubsw %[b], %[w0], %[a]; vpmaddubsw %[b], %[w1], %[b];"
              "vpmaddubsw %[d], %[w2], %[c]; vpmaddubsw %[d], %[w3], %[d];"
              "vpaddw %[c], %[a], %[a]; vpbroadcastd %[scales], %[c]; vpaddw %[d], %[b], %[b];"
              "vpmaddwd %[c], %[a], %[a]; vpmaddwd %[c], %[b], %[b];"
              "vpaddd %[a], %[left], %[left]; vpaddd %[b], %[right], %[right]"
              : [left] "+x"(dots[r][v]), [right] "+x"(dots[r][v + 1]), [a] "=&x"(a), [b] "=&x"(b),
                [c] "=&x"(c), [d] "=&x"(d)
              : [w0] "x"(held[0]), [w1] "x"(held[1]), [w2] "x"(held[2]), [w3] "x"(held[3]),
                [first] "m"(group.values[k / 4]), [second] "m"(group.values[k / 4 + 1]),
                [scales] "m"(group.scales[k / 8]));
        }
      }
    }
  }

  template <int Rows, int Vectors>
  static INLINE void add_scaled(const Ints (&dots)[Rows][Vectors], int g,
                                const uint32_t* scale_line, float* sums) {
    UNROLL for (int v = 0; v < Vectors; v += 2) {
      Floats scales[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        scales[i] = low_bfloat16(load<Words>(scale_line + (v + i) * kLanes) >> 16 * g);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int i = 0; i < 2; ++i) {
          float* sum = sums + r * kPanel + (v + i) * kLanes;
          store(sum, fma(to_floats(dots[r][v + i]), scales[i], load(sum)));
        }
      }
    }
  }
};

}  // namespace
}  // namespace specdec
