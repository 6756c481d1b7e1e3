// out = residual + the sum over a token's experts of share * mlp(norm(x)), for the live tokens.
//
// A choice is one token's pick of one expert. The choices are grouped by expert, so an expert's
// weights are read once, and those of an expert without a choice are not read at all.
#pragma once

#include "linear.h"

namespace specdec {
namespace {

INLINE bool is_live(const Experts& op, int64_t token) {
  return !op.up.count || token % op.up.tokens < op.up.count[token / op.up.tokens];
}

// A counting sort. Afterwards the choices of expert `e` end at `op.ends[e]` in `op.order`.
void group_choices(const Experts& op) {
  const auto for_each_choice = [&](const auto& visit) {
    for (int64_t choice = 0; choice < op.up.batch * op.up.tokens * op.per_token; ++choice) {
      const int64_t expert = min<int64_t>(op.experts - 1, max(0, op.chosen[choice]));
      if (is_live(op, choice / op.per_token)) visit(choice, op.ends[expert]);
    }
  };
  __builtin_memset(op.ends, 0, op.experts * sizeof(int32_t));
  for_each_choice([](int64_t, int32_t& size) { ++size; });
  for (int32_t e = 0, first = 0; e < op.experts; ++e) {
    const int32_t size = op.ends[e];
    op.ends[e] = first;
    first += size;
  }
  for_each_choice([&](int64_t choice, int32_t& end) { op.order[end++] = choice; });
}

// Applies each expert's matrix to its choices. `sharing` choices in a row have the same input.
void grouped_linear(const Experts& op, const Linear& stack, int64_t sharing, Pool& pool) {
  PassRows rows;
  for (int64_t e = 0, i = 0; e < op.experts; ++e) {
    // An expert that two passes shared would be read twice.
    if (rows.size + op.ends[e] - i > kPassRows) flush(stack, rows, pool);
    for (; i < op.ends[e]; ++i) {
      rows.add(e, op.order[i] / sharing, op.order[i]);
      if (rows.size == kPassRows) flush(stack, rows, pool);
    }
  }
  flush(stack, rows, pool);
}

// In the order of the token's own choices, which no other token can change.
void add_outputs(const Experts& op, int64_t token) {
  const int64_t width = op.down.outputs, first = token * op.per_token;
  float* out = op.out + token * width;
  if (!is_live(op, token)) {
    __builtin_memset(out, 0, width * sizeof(float));
    return;
  }
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats total{};
    for (int64_t choice = first; choice < first + op.per_token; ++choice) {
      const Floats output = load_some(op.down.out + choice * width + i, width - i);
      total = fma(splat(op.shares[choice]), output, total);
    }
    if (op.residual) total += load_some(op.residual + token * width + i, width - i);
    store_some(out + i, total, width - i);
  }
}

void experts(const Experts& op, Pool& pool) {
  group_choices(op);
  grouped_linear(op, op.up, op.per_token, pool);
  grouped_linear(op, op.down, 1, pool);
  const int64_t tokens = op.up.batch * op.up.tokens;
  const int64_t cost = op.ends[op.experts - 1] * op.down.outputs;
  parallel_for(pool, tokens, cost, [&](int64_t token) { add_outputs(op, token); });
}

}  // namespace
}  // namespace specdec
