// Tree attention over the live entries of a cache.
//
// A token's scores are first moved from cache order into the order of its positions, and every
// later sum runs in that order. So its bits do not depend on where its ancestors are stored, on its
// pages, or on where a ring wraps. An index numbers a row's entries as if they lay in one run.
#pragma once

#include "elementwise.h"
#include "entries.h"
#include "pages.h"
#include "threads.h"
#include "tile.h"

namespace specdec {
namespace {

// Queries that share one pass over a head's keys and values.
constexpr int64_t kPassQueries = 48;
// Cache entries that the tiles work on at a time.
constexpr int64_t kEntries = kPanel;

template <typename T>
struct Strided {
  T* data;
  int64_t stride;
  INLINE T* row(int64_t index) const { return data + index * stride; }
};

// out[rows][64] (+)= x[rows][terms] @ w[terms][64]
void multiply_panel(Strided<const float> x, Strided<const float> w, Strided<float> out,
                    int64_t rows, int64_t terms, bool fresh, Prefetcher& prefetcher) {
  for_each_tile<FloatTiles>(rows, [&](auto shape, int64_t row, int column) INLINE_LAMBDA {
    Tile<shape.kRows, shape.kVectors> tile(out.row(row) + column, out.stride, fresh);
    Prefetcher ahead = prefetcher;
    NO_UNROLL for (int64_t k = 0; k < terms; ++k) {
      ahead.advance<shape.kVectors>();
      const float* line = w.row(k) + column;
      tile.add(x.row(row) + k, x.stride, [&](int v) { return load(line + v * kLanes); });
    }
    tile.save(out.row(row) + column, out.stride);
    prefetcher = ahead;
  });
}

// Tokens that would not fit the slots or the cache count as dead.
int64_t live_tokens(const Attention& op, int64_t b) {
  if (op.length[b] < 0 || op.start[b] < 0) return 0;
  if (op.slots == 0) {
    const bool can_read = op.kv_parts == 0 && op.length[b] > 0 && op.length[b] <= op.capacity;
    return can_read ? max<int64_t>(0, min<int64_t>(op.count[b], op.tokens)) : 0;
  }
  const int64_t kept = op.is_ring ? min<int64_t>(op.length[b], op.window - 1) : op.length[b];
  const int64_t room = min(op.slots, op.capacity - kept) - op.start[b];
  return max<int64_t>(0, min(min<int64_t>(op.count[b], op.tokens), room));
}

// One key-value head of one row of the batch, in a cache of `Number`s.
template <typename Number>
struct Head {
  const Attention& op;
  const int64_t b, h, length = op.length[b], depth = op.depth;
  const int64_t origin = (b / op.storage.rows_per_pool * op.heads + h) * op.storage.stored * depth;
  Number* const keys = static_cast<Number*>(op.keys) + origin;
  Number* const values = static_cast<Number*>(op.values) + origin;

  // Where an entry lies in `keys` and `values`.
  INLINE int64_t place(int64_t index) const { return place_of(op.storage, b, index); }

  const float* input(int64_t token, int64_t part) const {
    const int64_t parts = op.group + op.kv_parts;
    return op.qkv + (((b * op.tokens + token) * op.heads + h) * parts + part) * depth;
  }

  float* output(int64_t token, int64_t query) const {
    return op.out + (((b * op.tokens + token) * op.heads + h) * op.group + query) * depth;
  }

  void normalize_and_rotate(const Norm& norm, int64_t token, int64_t part, float* out) const {
    normalize(norm, input(token, part), depth, out);
    const int64_t half = op.rotated / 2, at = (b * op.tokens + token) * half;
    for (int64_t i = 0; i < half; ++i) {
      const float low = out[i], high = out[half + i], cos = op.cos[at + i], sin = op.sin[at + i];
      out[i] = low * cos - high * sin;
      out[half + i] = high * cos + low * sin;
    }
  }

  void write_entries() const {
    if (op.kv_parts == 0) return;
    auto entry = reinterpret_cast<float*>(scratch(Use::kWorker, 4 * round_up(depth, kLanes)));
    auto keep = [&](Number* to) {
      for (int64_t d = 0; d < depth; d += kLanes) store_some(to + d, load(entry + d), depth - d);
    };
    for (int64_t t = 0, count = live_tokens(op, b); t < count; ++t) {
      const int64_t at = place(length + op.start[b] + t) * depth;
      normalize_and_rotate(op.key_norm, t, op.group, entry);
      keep(keys + at);
      normalize(op.value_norm, input(t, op.group + op.kv_parts - 1), depth, entry);
      keep(values + at);
    }
  }
};

// A run of one head's live tokens, with all their queries.
template <typename Number>
class AttentionPass {
 public:
  AttentionPass(const Head<Number>& head, int64_t first, int64_t tokens)
      : head_(head),
        op_(head.op),
        first_(first),
        tokens_(tokens),
        rows_(tokens * op_.group),
        slots_(min(op_.slots, op_.start[head.b] +
                                  (op_.is_causal ? first + tokens : live_tokens(op_, head.b)))),
        end_(head.length + slots_),
        base_(op_.window ? max<int64_t>(0, head.length + 1 - op_.window) / kLanes * kLanes : 0),
        width_(round_up(op_.depth, kPanel)),
        // The odd vector keeps the rows out of each other's cache sets.
        score_stride_(round_up(end_ - base_, 2 * kEntries) + kCacheLine / sizeof(float)) {
    const int64_t floats = (2 * rows_ + kEntries) * width_ + rows_ * (score_stride_ + 1);
    queries_ = reinterpret_cast<float*>(scratch(Use::kWorker, 4 * (floats + tokens * slots_)));
    totals_ = queries_ + rows_ * width_;
    staging_ = totals_ + rows_ * width_;
    scores_ = staging_ + kEntries * width_;
    masses_ = scores_ + rows_ * score_stride_;
    paths_ = reinterpret_cast<int32_t*>(masses_ + rows_);
  }

  void run() {
    for (int64_t t = 0; t < tokens_; ++t) trace_path(t);
    for (int64_t r = 0; r < rows_; ++r) {
      float* query = queries_ + r * width_;
      head_.normalize_and_rotate(op_.query_norm, first_ + r / op_.group, r % op_.group, query);
      for (int64_t i = 0; i < op_.depth; ++i) query[i] *= op_.scale;
    }
    score();
    for (int64_t r = 0; r < rows_; ++r) masses_[r] = exponentiate(r);
    mix();
    for (int64_t r = 0; r < rows_; ++r) {
      float* out = head_.output(first_ + r / op_.group, r % op_.group);
      const float share = 1 / masses_[r];
      for (int64_t i = 0; i < op_.depth; ++i) out[i] = totals_[r * width_ + i] * share;
    }
  }

 private:
  // What a token sees: the positions [begin, end), of which those from `length` on lie in `slots`.
  struct View {
    int64_t begin, end;
    const int32_t* slots;
    int64_t position;  // Its own.
  };

  void trace_path(int64_t t) {
    const int32_t* parents = op_.parents + head_.b * op_.slots;
    int32_t* path = paths_ + (t + 1) * slots_;
    int64_t end = head_.length;
    const int64_t own = op_.start[head_.b] + first_ + t;
    const int64_t last = op_.is_causal && slots_ ? own : slots_ - 1;
    for (int64_t slot = last; slot >= 0; ++end) {
      *--path = slot;
      slot = parents[slot] < slot ? parents[slot] : -1;
    }
    const int64_t position = slots_ ? max(head_.length, end - 1 - (last - own)) : own;
    const int64_t from = op_.shares_window ? head_.length : position;
    views_[t] = {op_.window ? max<int64_t>(0, from + 1 - op_.window) : 0, end, path, position};
  }

  float* score_at(int64_t row, int64_t index) const {
    return scores_ + row * score_stride_ + (index - base_);
  }

  // Scores every query against every entry, in cache order.
  void score() {
    const int64_t passes = row_tiles<FloatTiles>(rows_) * kPerFloat;
    for (int64_t at = base_; at < end_; at += kEntries) {
      stage_keys(at);
      const bool last = at + kEntries >= end_;
      const int64_t next = last ? base_ : at + kEntries, depth = op_.depth;
      // If the next block's two pages lie apart, half of the terms fetch each.
      const bool is_whole = run_of(op_.storage, head_.b, next, kEntries) == kEntries;
      const int64_t terms = is_whole ? depth : divide_up(depth, 2);
      for (int64_t k = 0; k < depth; k += terms) {
        const int64_t first = head_.place(next + (k ? kPage : 0));
        Prefetcher prefetcher((last ? head_.values : head_.keys) + first * depth, passes);
        multiply_panel({queries_ + k, width_}, {staging_ + k * kEntries, kEntries},
                       {score_at(0, at), score_stride_}, rows_, min(terms, depth - k), k == 0,
                       prefetcher);
      }
    }
  }

  // Transposes a block of keys, so that each score is a plain chain of multiply-adds.
  void stage_keys(int64_t at) {
    const int64_t depth = op_.depth;
    for (int64_t e = 0; e < kEntries; e += kLanes) {
      const int64_t entries = end_ - at - e, first = head_.place(at + e);
      // A vector's worth never crosses a page, since `base_` is a multiple of it.
      if (first + min<int64_t>(entries, kLanes) > op_.storage.stored) {
        stage_wrapping_keys(first, min<int64_t>(entries, kLanes), staging_ + e);
        continue;
      }
      for (int64_t d = 0; d < depth; d += kLanes) {
        const Number* keys = head_.keys + first * depth + d;
        float* to = staging_ + d * kEntries + e;
        if (entries >= kLanes && d + kLanes <= depth) {
          stage_square(to, [&](int i) { return load_some(keys + i * depth, kLanes); });
        } else {
          stage_square(to, [&](int i) {
            return load_some(keys + i * depth, i < entries ? depth - d : 0);
          });
        }
      }
    }
  }

  // The same for the few keys between which a ring wraps. It stays out of the common loop.
  __attribute__((noinline)) void stage_wrapping_keys(int64_t first, int64_t entries, float* to) {
    for (int64_t i = 0; i < kLanes; ++i) {
      const Number* key = head_.keys + head_.place(first + i) * op_.depth;
      for (int64_t d = 0; d < op_.depth; ++d) {
        to[d * kEntries + i] = load_some(key + d, i < entries)[0];
      }
    }
  }

  template <typename Row>
  static INLINE void stage_square(float* to, const Row& row) {
    Floats square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = row(i);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kEntries, square[i]);
  }

  // The scores are in position order by now, so the offsets are right on any branch of a tree.
  void add_position_bias(int64_t row, const View& view) {
    const int64_t reach = op_.reach, query = head_.h * op_.group + row % op_.group;
    const float* const centre = op_.position_bias + query * (2 * reach + 1) + reach;
    const float before = centre[-reach], after = centre[reach];
    const int64_t near = min(view.end, view.position - reach);
    const int64_t far = min(view.end, view.position + reach);
    int64_t p = view.begin;
    for (; p < near; ++p) *score_at(row, p) += before;
    for (; p < far; ++p) *score_at(row, p) += centre[p - view.position];
    for (; p < view.end; ++p) *score_at(row, p) += after;
  }

  // Turns a row's scores into softmax numerators in position order, and returns their sum.
  float exponentiate(int64_t row) {
    const View view = views_[row / op_.group];
    for (int64_t p = max(head_.length, view.begin); p < view.end; ++p) {
      *score_at(row, p) = *score_at(row, head_.length + view.slots[p - head_.length]);
    }
    if (op_.position_bias) add_position_bias(row, view);
    // A position always falls in the same lane.
    float* const low = score_at(row, view.begin / kLanes * kLanes);
    float* const high = score_at(row, round_up(view.end, kLanes));
    if (const float cap = op_.soft_cap) {
      for (float* s = low; s < high; s += kLanes) store(s, cap * hyperbolic_tangent(load(s) / cap));
    }
    for (float* s = low; s < score_at(row, view.begin); ++s) *s = -__builtin_inff();
    for (float* s = score_at(row, view.end); s < high; ++s) *s = -__builtin_inff();
    Floats peaks = load(low), mass{};
    for (float* s = low; s < high; s += kLanes) peaks = max(peaks, load(s));
    const float* sink = op_.sinks ? op_.sinks + head_.h * op_.group + row % op_.group : nullptr;
    const float peak = sink ? max(*sink, max_lanes(peaks)) : max_lanes(peaks);
    for (float* s = low; s < high; s += kLanes) {
      const Floats weights = exponential(load(s) - peak);
      store(s, weights);
      mass += weights;
    }
    return sum_lanes(mass) + (sink ? max_lanes(exponential(splat(*sink - peak))) : 0);
  }

  // Sums the values: each token's start of window, the prefix that all see, then each token's path.
  void mix() {
    const int64_t length = head_.length, group = op_.group;
    __builtin_memset(totals_, 0, rows_ * width_ * sizeof(float));
    int64_t common = 0;
    for (int64_t t = 0; t < tokens_; ++t) common = max(common, min(views_[t].begin, length));
    for (int64_t t = 0; t < tokens_; ++t) {
      const int64_t begin = views_[t].begin;
      add_values(t * group, group, begin, begin, common - begin);
    }
    add_values(0, rows_, common, common, length - common);
    for (int64_t t = 0; t < tokens_; ++t) {
      const View view = views_[t];
      for (int64_t p = max(length, view.begin), run; p < view.end; p += run) {
        const int32_t* slots = view.slots + (p - length);
        for (run = 1; p + run < view.end && slots[run] == slots[0] + run;) ++run;
        add_values(t * group, group, p, length + slots[0], run);
      }
    }
  }

  // Adds `count` values from cache index `index` on, with the weights from `position` on.
  void add_values(int64_t row, int64_t rows, int64_t position, int64_t index, int64_t count) {
    const int64_t depth = op_.depth;
    for (int64_t done = 0, entries; done < count; done += entries) {
      const int64_t first = head_.place(index + done);
      entries = run_of(op_.storage, head_.b, index + done, min(kEntries, count - done));
      const Strided<const Number> stored{head_.values + first * depth, depth};
      const int64_t next = done + entries < count ? head_.place(index + done + entries) : first;
      Prefetcher prefetcher(head_.values + next * depth, row_tiles<FloatTiles>(rows) * kPerFloat);
      Strided<const float> values{reinterpret_cast<const float*>(stored.data), depth};
      if (depth != width_ || kPerFloat > 1) {
        for (int64_t e = 0; e < entries; ++e) {
          for (int64_t d = 0; d < width_; d += kLanes) {
            store(staging_ + e * width_ + d, load_some(stored.row(e) + d, depth - d));
          }
        }
        values = {staging_, width_};
      }
      for (int64_t d = 0; d < width_; d += kPanel) {
        multiply_panel({score_at(row, position + done), score_stride_},
                       {values.data + d, values.stride}, {totals_ + row * width_ + d, width_}, rows,
                       entries, false, prefetcher);
      }
    }
  }

  static constexpr int kPerFloat = sizeof(float) / sizeof(Number);

  const Head<Number>& head_;
  const Attention& op_;
  const int64_t first_, tokens_, rows_;
  const int64_t slots_, end_;  // One past the last token's slot, and past its cache index.
  const int64_t base_;         // No token sees an entry before this one.
  const int64_t width_, score_stride_;
  float *queries_, *totals_, *staging_, *scores_, *masses_;
  int32_t* paths_;
  View views_[kPassQueries];
};

template <typename Number>
void attend(const Attention& op, Pool& pool) {
  const int64_t token_floats = op.heads * op.group * op.depth;
  int64_t most = 0, live = 0, cost = 0;
  for (int64_t b = 0; b < op.batch; ++b) {
    const int64_t count = live_tokens(op, b);
    float* dead = op.out + (b * op.tokens + count) * token_floats;
    __builtin_memset(dead, 0, (op.tokens - count) * token_floats * sizeof(float));
    most = max(most, count);
    live += count;
    const int64_t prefix = op.window ? min<int64_t>(op.length[b], op.window) : op.length[b];
    cost += 8 * count * token_floats * (prefix + op.start[b] + count);
  }
  if (live == 0) return;
  const int64_t heads = op.batch * op.heads;
  const int64_t passes = divide_up(most, max<int64_t>(1, kPassQueries / op.group));
  const int64_t pass_tokens = divide_up(most, passes);
  auto head_at = [&](int64_t at) { return Head<Number>{op, at / op.heads, at % op.heads}; };
  if (passes > 1 && op.kv_parts) {
    parallel_for(pool, heads, 16 * live * op.heads * op.depth,
                 [&](int64_t index) { head_at(index).write_entries(); });
  }
  parallel_for(pool, heads * passes, cost, [&](int64_t unit) {
    const auto head = head_at(unit / passes);
    if (passes == 1) head.write_entries();
    const int64_t first = unit % passes * pass_tokens;
    const int64_t tokens = min(pass_tokens, live_tokens(op, head.b) - first);
    if (tokens > 0) AttentionPass<Number>(head, first, tokens).run();
  });
}

void attention(const Attention& op, Pool& pool) {
  op.is_float16 ? attend<Float16>(op, pool) : attend<float>(op, pool);
}

}  // namespace
}  // namespace specdec
