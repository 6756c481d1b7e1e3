// The entry points of the recurrent layers.
#include "handlers.h"

namespace specdec {
namespace {

bool read_tree(Ints1 start, Ints1 count, Ints2 parents, int64_t batch, int64_t tokens,
               int64_t capacity, Tree& tree) {
  tree = {tokens, parents.dimensions()[1], start.typed_data(), count.typed_data(),
          parents.typed_data()};
  return has_shape(start, {batch}) && has_shape(count, {batch}) &&
         has_shape(parents, {batch, tree.slots}) && tree.slots <= capacity;
}

bool read_path(Ints2 slots, Ints1 count, int64_t batch, int64_t capacity, Path& path) {
  path = {slots.dimensions()[1], slots.typed_data(), count.typed_data()};
  return has_shape(slots, {batch, path.steps}) && has_shape(count, {batch}) && capacity > 0;
}

bool read_cache(Floats5 state, Floats4 window, Floats4 log_decays, Floats4 keys, Floats5 updates,
                DeltaRuleCache& c) {
  const auto shape = state.dimensions();
  c.batch = shape[0], c.heads = shape[1], c.group = shape[2];
  c.key_size = shape[3], c.value_size = shape[4];
  c.slots = keys.dimensions()[1];
  c.past = window.dimensions()[1] - c.slots;
  c.state = state.typed_data();
  c.window = window.typed_data();
  c.log_decays = log_decays.typed_data();
  c.keys = keys.typed_data();
  c.updates = updates.typed_data();
  const int64_t channels = 2 * c.key_size + c.group * c.value_size;
  return c.past >= 0 && has_shape(window, {c.batch, c.past + c.slots, c.heads, channels}) &&
         has_shape(log_decays, {c.batch, c.slots, c.heads, c.group}) &&
         has_shape(keys, {c.batch, c.slots, c.heads, c.key_size}) &&
         has_shape(updates, {c.batch, c.slots, c.heads, c.group, c.value_size});
}

bool read_cache(Floats3 state, Floats2 rates, Floats3 sizes, Floats3 drives, Floats3 writes,
                StateSpace& op) {
  const auto shape = state.dimensions();
  op.batch = shape[0], op.entries = shape[1], op.channels = shape[2];
  op.slots = sizes.dimensions()[1];
  op.state = state.typed_data();
  op.rates = rates.typed_data();
  op.sizes = sizes.typed_data();
  op.drives = drives.typed_data();
  op.writes = writes.typed_data();
  return has_shape(rates, {op.entries, op.channels}) &&
         has_shape(sizes, {op.batch, op.slots, op.channels}) &&
         has_shape(drives, {op.batch, op.slots, op.channels}) &&
         has_shape(writes, {op.batch, op.slots, op.entries});
}

// The remaining operands are those that the last four results alias.
ffi::Error run_delta_rule(ffi::ThreadPool threads, Floats4 x, Floats5 state, Floats2 conv,
                          Floats1 log_rates, Floats1 step_bias, Floats1 scale, Ints1 start,
                          Ints1 count, Ints2 parents, ffi::RemainingArgs, ffi::Result<Floats3> out,
                          ffi::Result<Floats4> window, ffi::Result<Floats4> log_decays,
                          ffi::Result<Floats4> keys, ffi::Result<Floats5> updates, int32_t isa,
                          float eps) {
  DeltaRule op;
  const DeltaRuleCache& c = op.cache;
  if (!read_cache(state, *window, *log_decays, *keys, *updates, op.cache)) {
    return misfit("delta_rule");
  }
  const int64_t tokens = x.dimensions()[1], channels = window->dimensions()[3];
  if (!read_tree(start, count, parents, c.batch, tokens, c.slots, op.tree) ||
      !has_shape(x, {c.batch, tokens, c.heads, channels + c.group * (c.value_size + 2)}) ||
      !has_shape(conv, {c.past + 1, c.heads * channels}) ||
      !has_shape(log_rates, {c.heads * c.group}) || !has_shape(step_bias, {c.heads * c.group}) ||
      !has_shape(scale, {c.value_size}) ||
      !has_shape(*out, {c.batch, tokens, c.heads * c.group * c.value_size})) {
    return misfit("delta_rule");
  }
  op.x = x.typed_data();
  op.conv = conv.typed_data();
  op.log_rates = log_rates.typed_data();
  op.step_bias = step_bias.typed_data();
  op.norm = {scale.typed_data(), nullptr, eps, false};
  op.out = out->typed_data();
  Pool pool = pool_of(threads);
  kernels_for(isa).delta_rule(op, pool);
  return ffi::Error::Success();
}

// Each layer has five operands, in the order of `read_cache`. Its two results alias the first two.
ffi::Error run_commit_delta_rule(ffi::ThreadPool threads, Ints2 slots, Ints1 count,
                                 ffi::RemainingArgs layers, ffi::RemainingRets results,
                                 int32_t isa) {
  Pool pool = pool_of(threads);
  for (size_t i = 0; 2 * i < results.size(); ++i) {
    auto state = results.get<Floats5>(2 * i);
    auto window = results.get<Floats4>(2 * i + 1);
    auto log_decays = layers.get<Floats4>(5 * i + 2), keys = layers.get<Floats4>(5 * i + 3);
    auto updates = layers.get<Floats5>(5 * i + 4);
    DeltaRuleCache cache;
    Path path;
    if (!state.has_value() || !window.has_value() || !log_decays.has_value() ||
        !keys.has_value() || !updates.has_value() ||
        !read_cache(**state, **window, *log_decays, *keys, *updates, cache) ||
        !read_path(slots, count, cache.batch, cache.slots, path)) {
      return misfit("delta_rule");
    }
    kernels_for(isa).commit_delta_rule(cache, path, pool);
  }
  return ffi::Error::Success();
}

ffi::Error run_state_space(ffi::ThreadPool threads, Floats3 state, Floats2 rates, Floats3 sizes,
                           Floats3 drives, Floats3 writes, Floats3 reads, Ints1 start, Ints1 count,
                           Ints2 parents, ffi::Result<Floats3> out, int32_t isa) {
  StateSpace op;
  Tree tree;
  if (!read_cache(state, rates, sizes, drives, writes, op) ||
      !read_tree(start, count, parents, op.batch, reads.dimensions()[1], op.slots, tree) ||
      !has_shape(reads, {op.batch, tree.tokens, op.entries}) ||
      !has_shape(*out, {op.batch, tree.tokens, op.channels})) {
    return misfit("state_space");
  }
  Pool pool = pool_of(threads);
  kernels_for(isa).state_space(op, tree, reads.typed_data(), out->typed_data(), pool);
  return ffi::Error::Success();
}

ffi::Error run_commit_state_space(ffi::ThreadPool threads, Floats3, Floats2 rates, Floats3 sizes,
                                  Floats3 drives, Floats3 writes, Ints2 slots, Ints1 count,
                                  ffi::Result<Floats3> state, int32_t isa) {
  StateSpace op;
  Path path;
  if (!read_cache(*state, rates, sizes, drives, writes, op) ||
      !read_path(slots, count, op.batch, op.slots, path)) {
    return misfit("state_space");
  }
  Pool pool = pool_of(threads);
  kernels_for(isa).commit_state_space(op, path, pool);
  return ffi::Error::Success();
}

// What both handlers of the state space begin with.
auto bind_state_space() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Floats3>()
      .Arg<Floats2>()
      .Arg<Floats3>()
      .Arg<Floats3>()
      .Arg<Floats3>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_delta_rule, run_delta_rule,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats4>()
                                  .Arg<Floats5>()
                                  .Arg<Floats2>()
                                  .Arg<Floats1>()
                                  .Arg<Floats1>()
                                  .Arg<Floats1>()
                                  .Arg<Ints1>()
                                  .Arg<Ints1>()
                                  .Arg<Ints2>()
                                  .RemainingArgs()
                                  .Ret<Floats3>()
                                  .Ret<Floats4>()
                                  .Ret<Floats4>()
                                  .Ret<Floats4>()
                                  .Ret<Floats5>()
                                  .Attr<int32_t>("isa")
                                  .Attr<float>("eps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_commit_delta_rule, run_commit_delta_rule,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Ints2>()
                                  .Arg<Ints1>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int32_t>("isa"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_state_space, run_state_space,
                              bind_state_space()
                                  .Arg<Floats3>()
                                  .Arg<Ints1>()
                                  .Arg<Ints1>()
                                  .Arg<Ints2>()
                                  .Ret<Floats3>()
                                  .Attr<int32_t>("isa"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specdec_commit_state_space, run_commit_state_space,
    bind_state_space().Arg<Ints2>().Arg<Ints1>().Ret<Floats3>().Attr<int32_t>("isa"));

#pragma GCC visibility pop

}  // namespace specdec
