// All that a gated delta-rule layer does between its two projections.
//
// A token takes the state S to `decay * S + key * update^T`. Scoring it needs only the state before
// it, and each slot keeps those three values, so a commit is one sweep over S for each token.
#pragma once

#include "elementwise.h"
#include "tree_walk.h"

namespace specdec {
namespace {

INLINE float scalar_exp(float x) { return exponential(splat(x))[0]; }
INLINE float softplus(float x) { return x > 20.f ? x : __builtin_log1pf(scalar_exp(x)); }

// The weights push a state out of the caches, and the processor prefetches only within a page.
INLINE void prefetch_after(const float* entries, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(entries + 1024 + i);
}

float dot(const float* a, const float* b, int64_t size) {
  Floats sum{};
  for_each_vector(size, [&](int64_t i, int64_t n) INLINE_LAMBDA {
    sum = fma(load_some(a + i, n), load_some(b + i, n), sum);
  });
  return sum_lanes(sum);
}

void scale_to_length(float length, const float* x, int64_t size, float* out) {
  const float factor = length / __builtin_sqrtf(dot(x, x, size) + 1e-6f);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor;
}

// One row's part of the cache for one key head and its `group` value heads.
struct DeltaHead {
  const DeltaRuleCache& c;
  int64_t row, head;

  int64_t channels() const { return 2 * c.key_size + c.group * c.value_size; }
  int64_t state_size() const { return c.key_size * c.value_size; }
  int64_t at(int64_t slot) const { return (row * c.slots + slot) * c.heads + head; }

  float* state(int64_t g) const {
    return c.state + ((row * c.heads + head) * c.group + g) * state_size();
  }
  float* window(int64_t entry) const {
    return c.window + ((row * (c.past + c.slots) + entry) * c.heads + head) * channels();
  }
  float& log_decay(int64_t slot, int64_t g) const { return c.log_decays[at(slot) * c.group + g]; }
  float* key(int64_t slot) const { return c.keys + at(slot) * c.key_size; }
  float* update(int64_t slot, int64_t g) const {
    return c.updates + (at(slot) * c.group + g) * c.value_size;
  }

  void advance(int64_t slot, int64_t g, const float* before, float* after) const {
    const Floats decay = splat(scalar_exp(log_decay(slot, g)));
    const float *keys = key(slot), *updates = update(slot, g);
    const int64_t rows = c.key_size, width = c.value_size;
    for (int64_t k = 0; k < rows; ++k, before += width, after += width) {
      const Floats weight = splat(keys[k]);
      prefetch_after(before, width);
      for_each_vector(width, [&](int64_t i, int64_t n) INLINE_LAMBDA {
        const Floats kept = decay * load_some(before + i, n);
        store_some(after + i, fma(weight, load_some(updates + i, n), kept), n);
      });
    }
  }
};

// Adds `kRows` rows of a state to two sums, weighted by the key and by the query.
template <int kRows>
INLINE void recall_rows(const float* state, int64_t width, const float* key, const float* query,
                        float* by_key, float* by_query) {
  prefetch_after(state, kRows * width);
  Floats keys[kRows], queries[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) keys[r] = splat(key[r]), queries[r] = splat(query[r]);
  for_each_vector(width, [&](int64_t i, int64_t n) INLINE_LAMBDA {
    Floats first = load(by_key + i), second = load(by_query + i);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats entries = load_some(state + r * width + i, n);
      first = fma(keys[r], entries, first);
      second = fma(queries[r], entries, second);
    }
    store(by_key + i, first);
    store(by_query + i, second);
  });
}

// One unit of work: a row's tokens, for one key head.
class DeltaPass {
 public:
  DeltaPass(const DeltaRule& op, const TreeWalk& walk, int64_t row, int64_t head)
      : op_(op),
        c_(op.cache),
        walk_(walk),
        own_{op.cache, row, head},
        sums_size_(round_up(c_.value_size, 16)) {
    const int64_t states = walk.states * own_.state_size();
    const int64_t floats = 2 * sums_size_ + states + walk.count * own_.channels();
    sums_ = reinterpret_cast<float*>(scratch(Use::kWorker, floats * sizeof(float)));
    spare_ = sums_ + 2 * sums_size_;
    mixed_ = spare_ + states;
  }

  void run() const {
    for (int32_t token = 0; token < walk_.count; ++token) convolve(token);
    for (int64_t g = 0; g < c_.group; ++g) {
      walk_.run(own_.state(g), spare_, own_.state_size(),
                [&](int32_t slot, const float* before, float* after) {
                  if (slot >= walk_.start) score(slot - walk_.start, g, before);
                  if (after) own_.advance(slot, g, before, after);
                });
    }
  }

 private:
  int64_t at(int64_t token) const {
    return (own_.row * op_.tree.tokens + token) * c_.heads + own_.head;
  }
  const float* inputs(int64_t token) const {
    return op_.x + at(token) * (own_.channels() + c_.group * (c_.value_size + 2));
  }

  // Leaves the token's query and values in `mixed_`, and its key in the cache.
  void convolve(int32_t token) const {
    const int64_t channels = own_.channels(), slot = walk_.start + token;
    float* mixed = mixed_ + token * channels;
    int64_t entry = c_.past + slot;
    __builtin_memcpy(own_.window(entry), inputs(token), channels * sizeof(float));
    __builtin_memset(mixed, 0, channels * sizeof(float));
    for (int64_t tap = c_.past; tap >= 0; --tap) {
      const float *x = own_.window(entry), *w = op_.conv + (tap * c_.heads + own_.head) * channels;
      for_each_vector(channels, [&](int64_t i, int64_t n) INLINE_LAMBDA {
        const Floats sum = fma(load_some(w + i, n), load_some(x + i, n), load_some(mixed + i, n));
        store_some(mixed + i, tap ? sum : activate(Activation::kSilu, sum), n);
      });
      entry = entry < c_.past ? entry - 1 : c_.past + walk_.parent(entry - c_.past);
    }
    scale_to_length(1.f / __builtin_sqrtf(c_.key_size), mixed, c_.key_size, mixed);
    scale_to_length(1.f, mixed + c_.key_size, c_.key_size, own_.key(slot));
  }

  void score(int32_t token, int64_t g, const float* state) const {
    const int64_t slot = walk_.start + token, rows = c_.key_size, width = c_.value_size;
    const float *query = mixed_ + token * own_.channels(), *key = own_.key(slot);
    float *by_key = sums_, *by_query = sums_ + sums_size_;
    __builtin_memset(sums_, 0, 2 * sums_size_ * sizeof(float));
    int64_t k = 0;
    for (; k + 4 <= rows; k += 4) {
      recall_rows<4>(state + k * width, width, key + k, query + k, by_key, by_query);
    }
    for (; k < rows; ++k) {
      recall_rows<1>(state + k * width, width, key + k, query + k, by_key, by_query);
    }

    const float* gates = inputs(token) + own_.channels();
    const float *strengths = gates + c_.group * width, *steps = strengths + c_.group;
    const int64_t value_head = own_.head * c_.group + g;
    own_.log_decay(slot, g) =
        -scalar_exp(op_.log_rates[value_head]) * softplus(steps[g] + op_.step_bias[value_head]);
    const float decay = scalar_exp(own_.log_decay(slot, g)), overlap = dot(query, key, rows);
    const float strength = 1.f / (1.f + scalar_exp(-strengths[g]));
    const float* value = query + 2 * rows + g * width;
    float *update = own_.update(slot, g), *out = op_.out + (at(token) * c_.group + g) * width;
    for (int64_t i = 0; i < width; ++i) {
      update[i] = strength * (value[i] - decay * by_key[i]);
      by_query[i] = decay * by_query[i] + overlap * update[i];
    }
    normalize(op_.norm, by_query, width, by_key);
    for_each_vector(width, [&](int64_t i, int64_t n) INLINE_LAMBDA {
      const Floats gate = activate(Activation::kSilu, load_some(gates + g * width + i, n));
      store_some(out + i, load(by_key + i) * gate, n);
    });
  }

  const DeltaRule& op_;
  const DeltaRuleCache& c_;
  const TreeWalk& walk_;
  const DeltaHead own_;
  const int64_t sums_size_;  // Whole cache lines, and so whole vectors.
  float *sums_, *spare_, *mixed_;
};

void delta_rule(const DeltaRule& op, Pool& pool) {
  const DeltaRuleCache& c = op.cache;
  const TreeWalk* walks = TreeWalk::of_rows(op.tree, c.batch);
  const int64_t width = c.heads * c.group * c.value_size;
  const int64_t live = clear_dead(walks, c.batch, op.tree.tokens, width, op.out);
  parallel_for(pool, c.batch * c.heads, live * width * c.key_size * 4, [&](int64_t unit) {
    const int64_t row = unit / c.heads;
    if (walks[row].count) DeltaPass(op, walks[row], row, unit % c.heads).run();
  });
}

void commit_delta_rule(const DeltaRuleCache& c, const Path& path, Pool& pool) {
  int64_t steps = 0;
  for (int64_t b = 0; b < c.batch; ++b) steps += path_length(path, b);
  const int64_t cost = steps * c.heads * c.group * c.key_size * c.value_size * 4;
  parallel_for(pool, c.batch * c.heads, cost, [&](int64_t unit) {
    const DeltaHead own{c, unit / c.heads, unit % c.heads};
    const int64_t count = path_length(path, own.row);
    const auto slot = [&](int64_t step) { return path_slot(path, own.row, step, c.slots); };
    for (int64_t g = 0; g < c.group; ++g) {
      for (int64_t i = 0; i < count; ++i) own.advance(slot(i), g, own.state(g), own.state(g));
    }
    // The new start of the window is the last `past` entries of the old start and the path.
    for (int64_t i = 0; count && i < c.past; ++i) {
      const int64_t from = count + i < c.past ? count + i : c.past + slot(count + i - c.past);
      __builtin_memcpy(own.window(i), own.window(from), own.channels() * sizeof(float));
    }
  });
}

}  // namespace
}  // namespace specdec
