// Mamba's scan. Channels do not interact, so a run of them takes all tokens while it is in cache.
#pragma once

#include "elementwise.h"
#include "tree_walk.h"

namespace specdec {
namespace {

constexpr int64_t kChannelRun = 64;

// One row's run of channels, from `first` on.
struct ChannelRun {
  const StateSpace& op;
  int64_t row, first;

  int64_t size() const { return min(kChannelRun, op.channels - first); }
  float* state() const { return op.state + row * op.entries * op.channels + first; }

  // The states' entries lie `stride` apart. `after` may be null, and so may `reads` with `out`.
  void step(int64_t slot, const float* before, float* after, int64_t stride, const float* reads,
            float* out) const {
    const int64_t at = row * op.slots + slot;
    for_each_vector(size(), [&](int64_t i, int64_t n) INLINE_LAMBDA {
      const Floats step_size = load_some(op.sizes + at * op.channels + first + i, n);
      const Floats drive = load_some(op.drives + at * op.channels + first + i, n);
      Floats sum{};
      for (int64_t e = 0; e < op.entries; ++e) {
        const Floats rate = load_some(op.rates + e * op.channels + first + i, n);
        const Floats kept = exponential(step_size * rate) * load_some(before + e * stride + i, n);
        const Floats entry = fma(splat(op.writes[at * op.entries + e]), drive, kept);
        if (after) store_some(after + e * stride + i, entry, n);
        if (reads) sum = fma(splat(reads[e]), entry, sum);
      }
      if (reads) store_some(out + i, sum, n);
    });
  }
};

template <typename Body>
void for_each_run(const StateSpace& op, int64_t steps, Pool& pool, const Body& body) {
  const int64_t runs = divide_up(op.channels, kChannelRun);
  parallel_for(pool, op.batch * runs, steps * op.entries * op.channels * 16, [&](int64_t unit) {
    body(ChannelRun{op, unit / runs, unit % runs * kChannelRun});
  });
}

void state_space(const StateSpace& op, const Tree& tree, const float* reads, float* out,
                 Pool& pool) {
  const TreeWalk* walks = TreeWalk::of_rows(tree, op.batch);
  const int64_t live = clear_dead(walks, op.batch, tree.tokens, op.channels, out);
  for_each_run(op, live, pool, [&](const ChannelRun& run) {
    const TreeWalk& walk = walks[run.row];
    const int64_t size = op.entries * kChannelRun;
    float* copy = reinterpret_cast<float*>(scratch(Use::kWorker, (walk.states + 1) * size * 4));
    for (int64_t e = 0; e < op.entries; ++e) {
      __builtin_memcpy(copy + e * kChannelRun, run.state() + e * op.channels, run.size() * 4);
    }
    walk.run(copy, copy + size, size, [&](int32_t slot, const float* before, float* after) {
      if (slot < walk.start) return run.step(slot, before, after, kChannelRun, nullptr, nullptr);
      const int64_t token = run.row * tree.tokens + slot - walk.start;
      run.step(slot, before, after, kChannelRun, reads + token * op.entries,
               out + token * op.channels + run.first);
    });
  });
}

void commit_state_space(const StateSpace& op, const Path& path, Pool& pool) {
  int64_t steps = 0;
  for (int64_t b = 0; b < op.batch; ++b) steps += path_length(path, b);
  for_each_run(op, steps, pool, [&](const ChannelRun& run) {
    for (int64_t i = 0; i < path_length(path, run.row); ++i) {
      const int64_t slot = path_slot(path, run.row, i, op.slots);
      run.step(slot, run.state(), run.state(), op.channels, nullptr, nullptr);
    }
  });
}

}  // namespace
}  // namespace specdec
