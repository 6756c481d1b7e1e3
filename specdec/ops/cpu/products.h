// The inner loops of `linear`, one for each weight format. Each defines:
//
//   Strip      How 64 of a row's activations are stored.
//   encode     Stores a whole row so, in strips that lie `stride` apart.
//   Tiles      The shapes of its register tiles...
//   FewTiles   ...and their shapes when one tile holds all the rows.
//   multiply   Adds a block's product to a tile of sums.
//   rescale    Applies to a row's finished sums any scale that all their terms share.
#pragma once

#include "tile.h"

namespace specdec {
namespace {

constexpr int64_t strip_words(Format format) {
  return kStripLines[static_cast<int>(format)] * kPanel;
}

// A few strips of one panel, small enough to stay in the first-level cache for all the rows.
template <typename Strip>
struct Block {
  const uint32_t* weights;
  const Strip* x;  // [strips][rows]
  int64_t strips, rows;
  float* sums;  // [rows][kPanel]
  bool fresh;   // The panel's first block: `sums` holds nothing yet.
};

template <Format F>
struct FloatProduct {
  static constexpr Format kFormat = F;
  static constexpr int kBlockStrips = F == Format::kFloat32 ? 1 : 2;
  using Tiles = FloatTiles;
  using FewTiles = TallFloatTiles;

  struct Strip {
    float values[kStrip];
  };

  static void encode(const float* x, int64_t strips, Strip* to, int64_t stride) {
    for (int64_t s = 0; s < strips; ++s) to[s * stride] = load<Strip>(x + s * kStrip);
  }

  static INLINE void rescale(float*, const Strip&, const uint32_t*) {}

  template <int Rows, int Vectors>
  static __attribute__((noinline)) void multiply(const Block<Strip>& block, int64_t row, int column,
                                                 Prefetcher& prefetcher) {
    float* sums = block.sums + row * kPanel + column;
    Tile<Rows, Vectors> tile(sums, kPanel, block.fresh);
    Prefetcher ahead = prefetcher;
    const uint32_t* w = block.weights + column;
    for (int64_t s = 0; s < block.strips; ++s) {
      const float* x = block.x[s * block.rows + row].values;
      NO_UNROLL for (const uint32_t* end = w + strip_words(F); w != end; w += kPanel) {
        ahead.advance<Vectors, (Rows > 1)>();
        if constexpr (F == Format::kFloat32) {
          tile.add(x++, kStrip, [&](int v) { return load(w + v * kLanes); });
        } else {
          tile.add(x++, kStrip, [&](int v) { return low_bfloat16(load<Words>(w + v * kLanes)); });
          w = reloaded(w);
          tile.add(x++, kStrip, [&](int v) { return high_bfloat16(load<Words>(w + v * kLanes)); });
        }
      }
    }
    tile.save(sums, kPanel);
    prefetcher = ahead;
  }
};

// Widens each weight to its exact value, so the sums have the bits that float32 weights give.
struct Mxfp4Product : FloatProduct<Format::kFloat32> {
  static constexpr Format kFormat = Format::kMxfp4;
  static constexpr int kBlockStrips = 5;

  template <int Rows, int Vectors>
  static __attribute__((noinline)) void multiply(const Block<Strip>& block, int64_t row, int column,
                                                 Prefetcher& prefetcher) {
    float* sums = block.sums + row * kPanel + column;
    Tile<Rows, Vectors> tile(sums, kPanel, block.fresh);
    Prefetcher ahead = prefetcher;
    const uint32_t* w = block.weights + column;
    for (int64_t s = 0; s < block.strips; ++s) {
      const float* x = block.x[s * block.rows + row].values;
      const uint32_t* scale_line = w;
      w += kPanel;
      ahead.advance<Vectors>();
      NO_UNROLL for (int g = 0; g < kStrip / kGroup; ++g) {
        Floats scales[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          scales[v] = low_bfloat16(load<Words>(scale_line + v * kLanes) >> 16 * g);
        }
        NO_UNROLL for (int k = 0; k < kGroup; k += 8, w += kPanel) {
          ahead.advance<Vectors>();
          NO_UNROLL for (int shift = 0; shift < 32; shift += 4) {
            const uint32_t* line = reloaded(w);
            const Floats* scale = reloaded(scales);
            tile.add(x++, kStrip, [&](int v) {
              return widen_e2m1(load<Words>(line + v * kLanes) >> shift) * scale[v];
            });
          }
        }
      }
    }
    tile.save(sums, kPanel);
    prefetcher = ahead;
  }
};

// The same for FP8.
struct Fp8Product : FloatProduct<Format::kFloat32> {
  static constexpr Format kFormat = Format::kFp8;
  static constexpr int kBlockStrips = 3;

  template <int Rows, int Vectors>
  static __attribute__((noinline)) void multiply(const Block<Strip>& block, int64_t row, int column,
                                                 Prefetcher& prefetcher) {
    float* sums = block.sums + row * kPanel + column;
    Tile<Rows, Vectors> tile(sums, kPanel, block.fresh);
    Prefetcher ahead = prefetcher;
    const uint32_t* w = block.weights + column;
    for (int64_t s = 0; s < block.strips; ++s, w += strip_words(kFormat)) {
      const float* x = block.x[s * block.rows + row].values;
      ahead.advance<Vectors>();
      NO_UNROLL for (int k = 0; k < kStrip; ++k) {
        if (k % 4 == 0) ahead.advance<Vectors>();
        const uint32_t *scales = reloaded(w), *line = scales + (1 + k / 4) * kPanel;
        tile.add(x + k, kStrip, [&](int v) {
          const Words codes = load<Words>(line + v * kLanes) >> k % 4 * 8;
          return widen_e4m3(codes) * load(scales + v * kLanes);
        });
      }
    }
    tile.save(sums, kPanel);
    prefetcher = ahead;
  }
};

}  // namespace
}  // namespace specdec
