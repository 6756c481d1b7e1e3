// out = residual + activation(norm(x) @ weight + bias), for the live rows only.
#pragma once

#include "elementwise.h"
#include "products.h"
#include "threads.h"

namespace specdec {
namespace {

// Rows that share one pass over the weights. It bounds the scratch memory.
constexpr int kPassRows = 192;

// Turns one row's sums for one panel into output.
void finish_panel(const Linear& op, int64_t row, int64_t panel, float* sums) {
  int64_t first = panel * kPanel, width = op.outputs;
  int64_t size = min<int64_t>(kPanel, width - first);
  if (op.bias) {
    for (int64_t i = 0; i < size; ++i) sums[i] += op.bias[first + i];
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
    if (op.gated) y *= load(ups + i);
    if (op.residual) y += load_some(op.residual + at + i, size - i);
    store_some(op.out + at + i, y, size - i);
  }
}

// One pass over the weights for up to kPassRows rows.
template <typename Product>
class LinearPass {
  using Strip = typename Product::Strip;
  static constexpr int64_t kStripWords = Product::kLines * kPanel;

 public:
  LinearPass(const Linear& op, const int64_t* live, int64_t rows)
      : op_(op),
        live_(live),
        rows_(rows),
        strips_(divide_up(op.inputs, kStrip)),
        block_strips_(divide_up(strips_, divide_up(strips_, Product::kBlockStrips))),
        x_(reinterpret_cast<Strip*>(scratch(Use::kJob, strips_ * rows * sizeof(Strip)))) {}

  void run(Pool& pool) const {
    parallel_for(pool, rows_, rows_ * op_.inputs * 4, [&](int64_t row) { encode(row); });
    const int64_t panels = divide_up(op_.outputs, kPanel);
    const int64_t cost = panels * strips_ * kStripWords * (3 + rows_);
    share_out(pool, panels, cost, [&](Share& share) { work(share); });
  }

 private:
  void encode(int64_t row) const {
    float* x = reinterpret_cast<float*>(scratch(Use::kWorker, strips_ * kStrip * sizeof(float)));
    normalize(op_.norm, op_.x + live_[row] * op_.inputs, op_.inputs, x);
    for (int64_t i = op_.inputs; i < strips_ * kStrip; ++i) x[i] = 0;
    for (int64_t s = 0; s < strips_; ++s) Product::encode(x + s * kStrip, x_[s * rows_ + row]);
  }

  const uint32_t* weights(int64_t panel, int64_t strip) const {
    return op_.panels + (panel * strips_ + strip) * kStripWords;
  }

  void work(Share& share) const {
    float* sums = reinterpret_cast<float*>(scratch(Use::kWorker, rows_ * kPanel * sizeof(float)));
    for (Range mine = claim(share); mine.begin < mine.end;) {
      const int64_t panel = mine.begin++;
      for (int64_t s = 0; s < strips_; s += block_strips_) {
        const uint32_t* next = weights(panel, s) + block_strips_ * kStripWords;
        if (s + block_strips_ >= strips_ && mine.begin == mine.end) {
          // Claiming a block early tells the prefetcher where this thread goes next.
          mine = claim(share);
          next = mine.begin < mine.end ? weights(mine.begin, 0) : weights(panel, s);
        }
        const int64_t strips = min(block_strips_, strips_ - s);
        multiply({weights(panel, s), x_ + s * rows_, strips, rows_, sums, s == 0}, next);
      }
      for (int64_t r = 0; r < rows_; ++r) finish_panel(op_, live_[r], panel, sums + r * kPanel);
    }
  }

  void multiply(const Block<Strip>& block, const uint32_t* next) const {
    if (rows_ <= Product::FewTiles::kMaxRows) {
      multiply_with<typename Product::FewTiles>(block, next);
    } else {
      multiply_with<typename Product::Tiles>(block, next);
    }
  }

  template <typename Tiles>
  void multiply_with(const Block<Strip>& block, const uint32_t* next) const {
    Prefetcher prefetcher(next, row_tiles<Tiles>(rows_));
    for_each_tile<Tiles>(rows_, [&](auto shape, int64_t row, int column) {
      Product::template multiply<shape.kRows, shape.kVectors>(block, row, column, prefetcher);
    });
  }

  const Linear& op_;
  const int64_t* live_;  // Each row's index in `op_.x` and `op_.out`.
  const int64_t rows_, strips_, block_strips_;
  Strip* const x_;
};

void linear_pass(const Linear& op, const int64_t* live, int64_t rows, Pool& pool) {
  switch (op.format) {
    case Format::kFloat32:
      return LinearPass<FloatProduct<Format::kFloat32>>(op, live, rows).run(pool);
    case Format::kBfloat16:
      return LinearPass<FloatProduct<Format::kBfloat16>>(op, live, rows).run(pool);
    case Format::kInt8:
      return LinearPass<IntegerProduct<Format::kInt8>>(op, live, rows).run(pool);
    case Format::kInt4:
      return LinearPass<IntegerProduct<Format::kInt4>>(op, live, rows).run(pool);
  }
}

void linear(const Linear& op, Pool& pool) {
  const int64_t width = op.gated ? op.outputs / 2 : op.outputs;
  int64_t live[kPassRows], rows = 0;
  for (int64_t b = 0; b < op.batch; ++b) {
    const int64_t count = op.count ? min(op.tokens, max<int64_t>(0, op.count[b])) : op.tokens;
    float* dead = op.out + (b * op.tokens + count) * width;
    __builtin_memset(dead, 0, (op.tokens - count) * width * sizeof(float));
    for (int64_t t = 0; t < count; ++t) {
      live[rows++] = b * op.tokens + t;
      if (rows == kPassRows) {
        linear_pass(op, live, rows, pool);
        rows = 0;
      }
    }
  }
  if (rows > 0) linear_pass(op, live, rows, pool);
}

}  // namespace
}  // namespace specdec
