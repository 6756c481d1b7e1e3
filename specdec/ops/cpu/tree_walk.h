// Takes a recurrent state through a tree of slots, with one step for each.
#pragma once

#include "kernels.h"
#include "simd.h"
#include "threads.h"

namespace specdec {
namespace {

constexpr int32_t kRoot = -1;

// One row's live tokens and their ancestors, linked for a depth-first walk.
class TreeWalk {
 public:
  // The walks of all rows, in the job's scratch memory.
  static const TreeWalk* of_rows(const Tree& tree, int64_t batch) {
    const int64_t ints = 3 * (tree.slots + 1);
    char* memory = scratch(Use::kJob, batch * (sizeof(TreeWalk) + ints * sizeof(int32_t)));
    TreeWalk* walks = reinterpret_cast<TreeWalk*>(memory);
    int32_t* links = reinterpret_cast<int32_t*>(walks + batch);
    for (int64_t b = 0; b < batch; ++b) walks[b].link(tree, b, links + b * ints);
    return walks;
  }

  int32_t parent(int32_t slot) const { return max(kRoot, min(parents_[slot], slot - 1)); }

  // Calls `step(slot, before, after)`, parents first. `after` may be `before`, and is null for a
  // slot whose state nobody needs. `spare` has room for `states` states of `size` floats.
  template <typename Step>
  void run(const float* committed, float* spare, int64_t size, const Step& step) const {
    descend(first_child_[kRoot], committed, spare, size, step);
  }

  int32_t start, count;  // The live tokens' slots.
  int32_t states;

 private:
  static constexpr int32_t kNone = -1;

  void link(const Tree& tree, int64_t row, int32_t* memory) {
    start = max(0, tree.start[row]);
    count = max<int64_t>(0, min<int64_t>(min<int64_t>(tree.count[row], tree.tokens),
                                         tree.slots - start));
    parents_ = tree.parents + row * tree.slots;
    // Each array also has an entry at kRoot.
    first_child_ = memory + 1;
    next_sibling_ = first_child_ + tree.slots + 1;
    int32_t* forks = next_sibling_ + tree.slots + 1;  // The most that are open at once below.
    const int32_t end = count ? start + count : 0;
    for (int32_t slot = kRoot; slot < end; ++slot) first_child_[slot] = kNone, forks[slot] = 0;
    for (int32_t slot = end - 1; slot >= 0; --slot) {
      const bool is_leaf = first_child_[slot] == kNone;
      if (slot < start && is_leaf) continue;
      const int32_t above = parent(slot);
      next_sibling_[slot] = first_child_[above];
      first_child_[above] = slot;
      forks[above] = max(forks[above], forks[slot] + (!is_leaf && next_sibling_[slot] != kNone));
    }
    states = forks[kRoot] + 1;
  }

  template <typename Step>
  void descend(int32_t slot, const float* before, float* spare, int64_t size,
               const Step& step) const {
    while (slot != kNone) {
      const int32_t child = first_child_[slot], sibling = next_sibling_[slot];
      if (child == kNone) {
        step(slot, before, nullptr);
        slot = sibling;
      } else if (sibling == kNone) {  // Nobody else needs `before`, so a chain runs in place.
        step(slot, before, spare);
        before = spare;
        slot = child;
      } else {
        float* after = before == spare ? spare + size : spare;
        step(slot, before, after);
        descend(child, after, after, size, step);
        slot = sibling;
      }
    }
  }

  const int32_t* parents_;
  int32_t *first_child_, *next_sibling_;
};

// Gives dead tokens zeros, and returns the number of live ones.
int64_t clear_dead(const TreeWalk* walks, int64_t batch, int64_t tokens, int64_t width,
                   float* out) {
  int64_t live = 0;
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t count = walks[b].count;
    __builtin_memset(out + (b * tokens + count) * width, 0, (tokens - count) * width * 4);
    live += count;
  }
  return live;
}

INLINE int64_t path_length(const Path& path, int64_t row) {
  return max<int64_t>(0, min<int64_t>(path.count[row], path.steps));
}

INLINE int64_t path_slot(const Path& path, int64_t row, int64_t step, int64_t slots) {
  return max<int64_t>(0, min<int64_t>(path.slots[row * path.steps + step], slots - 1));
}

// Calls `body(i, lanes)` for each vector of `size` floats. Only the last is short.
template <typename Body>
INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

}  // namespace
}  // namespace specdec
