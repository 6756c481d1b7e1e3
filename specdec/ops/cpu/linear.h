// out = residual + activation(norm(x) @ weight + bias), for the live rows only.
#pragma once

#include "elementwise.h"
#include "grid_product.h"
#include "int16_product.h"
#include "products.h"
#include "threads.h"

#if defined(SPECDEC_AVX2)
#include "byte_products_avx2.h"
#else
#include "byte_products.h"
#endif

namespace specdec {
namespace {

// Rows that share one pass over the weights. It bounds the scratch memory.
constexpr int kPassRows = 192;

// The rows of one pass, in runs that each use one matrix of a stack. A plain weight has one run.
struct PassRows {
  struct Run {
    int64_t matrix, first, size;
  };

  int64_t size = 0, run_count = 0;
  int64_t from[kPassRows], to[kPassRows];  // Each row's index in `x`, and that in `out`.
  int64_t run_of[kPassRows];
  Run runs[kPassRows];

  INLINE void add(int64_t matrix, int64_t input, int64_t output) {
    if (size == 0 || runs[run_count - 1].matrix != matrix) runs[run_count++] = {matrix, size, 0};
    ++runs[run_count - 1].size;
    from[size] = input, to[size] = output, run_of[size] = run_count - 1;
    ++size;
  }
};

// Turns one row's sums for one panel into output.
void finish_panel(const Linear& op, int64_t matrix, int64_t row, int64_t panel, float* sums) {
  int64_t first = panel * kPanel, width = op.outputs;
  int64_t size = min<int64_t>(kPanel, width - first);
  if (op.bias) {
    for (int64_t i = 0; i < size; ++i) sums[i] += op.bias[matrix * width + first + i];
  }
  float gates[kPanel / 2], ups[kPanel / 2];
  if (op.gated) {
    for (int i = 0; i < kPanel / 2; ++i) gates[i] = sums[2 * i], ups[i] = sums[2 * i + 1];
    sums = gates;
    first /= 2, width /= 2, size /= 2;
  }
  const int64_t at = row * width + first;
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats y = activate(op.activation, load(sums + i));
    if (op.gated) {
      const bool clamped = op.activation == Activation::kClampedSwiglu;
      y = clamped ? clamped_swiglu(y, load(ups + i), op.limit, op.alpha) : y * load(ups + i);
    }
    if (op.residual) y += load_some(op.residual + at + i, size - i);
    store_some(op.out + at + i, y, size - i);
  }
}

// One pass over the weights for up to kPassRows rows.
template <typename Product>
class LinearPass {
  using Strip = typename Product::Strip;
  static constexpr bool kIsGrid = Product::kFormat == Format::kGrid;
  static constexpr int kInputs = kIsGrid ? kBlock : kStrip;  // Of a strip.

 public:
  LinearPass(const Linear& op, const PassRows& rows, Product product = {})
      : product_(product),
        op_(op),
        rows_(rows),
        panels_(divide_up(op.outputs, kPanel)),
        strips_(divide_up(op.inputs, kInputs)),
        strip_words_(kIsGrid ? panel_lines(op.format, op.grid, kBlock) * kPanel
                             : strip_words(op.format)),
        panel_words_(panel_lines(op.format, op.grid, op.inputs) * kPanel),
        block_strips_(divide_up(strips_, divide_up(strips_, Product::kBlockStrips))),
        x_(reinterpret_cast<Strip*>(scratch(Use::kJob, strips_ * rows.size * sizeof(Strip)))) {}

  // A unit of work is one panel of one run's matrix.
  void run(Pool& pool) const {
    parallel_for(pool, rows_.size, rows_.size * op_.inputs * 4, [&](int64_t row) { encode(row); });
    const int64_t cost = panels_ * panel_words_ * (3 * rows_.run_count + rows_.size);
    share_out(pool, rows_.run_count * panels_, cost, [&](Share& share) { work(share); });
  }

 private:
  void encode(int64_t row) const {
    float* x = reinterpret_cast<float*>(scratch(Use::kWorker, strips_ * kInputs * sizeof(float)));
    normalize(op_.norm, op_.x + rows_.from[row] * op_.inputs, op_.inputs, x);
    for (int64_t i = op_.inputs; i < strips_ * kInputs; ++i) x[i] = 0;
    const PassRows::Run& run = rows_.runs[rows_.run_of[row]];
    product_.encode(x, strips_, encoded(run, 0) + (row - run.first), run.size);
  }

  Strip* encoded(const PassRows::Run& run, int64_t strip) const {
    return x_ + run.first * strips_ + strip * run.size;
  }

  const uint32_t* weights(int64_t unit) const {
    const int64_t panel = rows_.runs[unit / panels_].matrix * panels_ + unit % panels_;
    return op_.panels + panel * panel_words_;
  }

  void work(Share& share) const {
    const int64_t sums_size = rows_.size * kPanel * sizeof(float);
    float* sums = reinterpret_cast<float*>(scratch(Use::kWorker, sums_size));
    for (Range mine = claim(share); mine.begin < mine.end;) {
      const int64_t unit = mine.begin++, panel = unit % panels_;
      const PassRows::Run& run = rows_.runs[unit / panels_];
      const uint32_t *block = weights(unit), *end = block + panel_words_;
      for (int64_t s = 0; s < strips_; s += block_strips_) {
        const uint32_t* next = min(block + block_strips_ * strip_words_, end);
        // Within a matrix, the next panel follows in memory and the prefetcher simply runs on.
        if (s + block_strips_ >= strips_ && (mine.begin == mine.end || panel + 1 == panels_)) {
          // Claiming a block early tells the prefetcher where this thread goes next.
          if (mine.begin == mine.end) mine = claim(share);
          next = mine.begin < mine.end ? weights(mine.begin) : block;
        }
        const int64_t strips = min(block_strips_, strips_ - s);
        multiply({block, encoded(run, s), strips, run.size, sums, s == 0}, s * kInputs, next);
        block = next;
      }
      const uint32_t* end_lines = end - kPanel;
      for (int64_t r = 0; r < run.size; ++r) {
        Product::rescale(sums + r * kPanel, encoded(run, 0)[r], end_lines);
        finish_panel(op_, run.matrix, rows_.to[run.first + r], panel, sums + r * kPanel);
      }
    }
  }

  void multiply(const Block<Strip>& block, int64_t input, const uint32_t* next) const {
    if constexpr (kIsGrid) {
      product_.multiply(block, min<int64_t>(kBlock, round_up(op_.inputs - input, kStrip)), next);
    } else if (block.rows <= Product::FewTiles::kMaxRows) {
      multiply_with<typename Product::FewTiles>(block, next);
    } else {
      multiply_with<typename Product::Tiles>(block, next);
    }
  }

  template <typename Tiles>
  void multiply_with(const Block<Strip>& block, const uint32_t* next) const {
    Prefetcher prefetcher(next, row_tiles<Tiles>(block.rows));
    for_each_tile<Tiles>(block.rows, [&](auto shape, int64_t row, int column) {
      Product::template multiply<shape.kRows, shape.kVectors>(block, row, column, prefetcher);
    });
  }

  const Product product_;
  const Linear& op_;
  const PassRows& rows_;
  const int64_t panels_, strips_, strip_words_, panel_words_, block_strips_;
  Strip* const x_;
};

void linear_pass(const Linear& op, const PassRows& rows, Pool& pool) {
  switch (op.format) {
    case Format::kFloat32:
      return LinearPass<FloatProduct<Format::kFloat32>>(op, rows).run(pool);
    case Format::kBfloat16:
      return LinearPass<FloatProduct<Format::kBfloat16>>(op, rows).run(pool);
    case Format::kInt16:
      return LinearPass<Int16Product>(op, rows).run(pool);
    case Format::kInt8:
      return LinearPass<ByteProduct>(op, rows).run(pool);
    case Format::kMxfp4:
      return LinearPass<Mxfp4Product>(op, rows).run(pool);
    case Format::kFp8:
      return LinearPass<Fp8Product>(op, rows).run(pool);
    case Format::kGrid:
    case Format::kStepped:
      return LinearPass<GridProduct>(op, rows, GridProduct(op)).run(pool);
  }
}

// Computes the rows that have been added, if any, and forgets them.
void flush(const Linear& op, PassRows& rows, Pool& pool) {
  if (rows.size > 0) linear_pass(op, rows, pool);
  rows.size = rows.run_count = 0;
}

void linear(const Linear& op, Pool& pool) {
  const int64_t width = op.gated ? op.outputs / 2 : op.outputs;
  PassRows rows;
  for (int64_t b = 0; b < op.batch; ++b) {
    const int64_t count = op.count ? min(op.tokens, max<int64_t>(0, op.count[b])) : op.tokens;
    float* dead = op.out + (b * op.tokens + count) * width;
    __builtin_memset(dead, 0, (op.tokens - count) * width * sizeof(float));
    for (int64_t row = b * op.tokens; row < b * op.tokens + count; ++row) {
      rows.add(0, row, row);
      if (rows.size == kPassRows) flush(op, rows, pool);
    }
  }
  flush(op, rows, pool);
}

}  // namespace
}  // namespace specdec
