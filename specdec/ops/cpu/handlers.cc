// The library's entry points: they check XLA's buffers and pick an instruction set.
#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "handlers.h"
#include "pages.h"

namespace specdec {
namespace {

enum NormFlags { kNormScale = 1, kNormBias = 2, kNormCenter = 4 };
enum LinearFlags { kCount = 1, kBias = 2, kResidual = 4, kGated = 8, kDownBias = 16 };

// Reads a call's optional operands in order, and remembers whether all of them fitted.
class Optionals {
 public:
  explicit Optionals(const ffi::RemainingArgs& operands) : operands_(operands) {}

  template <typename T>
  const T* take(bool present, std::initializer_list<int64_t> shape) {
    if (!present) return nullptr;
    constexpr ffi::DataType kType = std::is_same_v<T, float> ? ffi::F32 : ffi::S32;
    const auto buffer = operands_.get<ffi::Buffer<kType>>(next_++);
    fit_ = fit_ && buffer.has_value() && has_shape(*buffer, shape);
    return fit_ ? buffer->typed_data() : nullptr;
  }

  Norm take_norm(int32_t flags, float eps, int64_t size) {
    return {take<float>(flags & kNormScale, {size}), take<float>(flags & kNormBias, {size}), eps,
            (flags & kNormCenter) != 0};
  }

  bool fit() const { return fit_ && next_ == operands_.size(); }

 private:
  const ffi::RemainingArgs& operands_;
  size_t next_ = 0;
  bool fit_ = true;
};

using FormatCode = ffi::Span<const int32_t>;

// From the numbers of `kernel_code` in ops/weights.py.
void set_format(Linear& op, const int32_t* code) {
  op.format = static_cast<Format>(code[0]);
  op.grid = {code[1], code[2], code[3], code[4], code[5],
             code[6] != 0, code[7] != 0, code[8] != 0, code[9] != 0};
}

// The allocator maps a large program's scratch memory anew for each call. In small pages, the
// faults of a batch's logits take longer than a small model's forward pass.
void prefer_huge_pages(void* data, size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHuge - 1) & -kHuge, end = (start + bytes) & -kHuge;
  if (bytes >= 8 * kHuge) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

ffi::Error run_linear(ffi::ThreadPool threads, Floats3 x, Words3 panels,
                      ffi::RemainingArgs rest, ffi::Result<Floats3> out, int32_t isa,
                      FormatCode format, int32_t activation, int32_t flags, int32_t norm,
                      float eps) {
  Optionals optionals(rest);
  const int64_t width = out->dimensions()[2];
  Linear op{};
  op.batch = x.dimensions()[0];
  op.tokens = x.dimensions()[1];
  op.inputs = x.dimensions()[2];
  op.gated = flags & kGated;
  op.outputs = op.gated ? 2 * width : width;
  op.x = x.typed_data();
  op.panels = panels.typed_data();
  set_format(op, format.begin());
  op.activation = static_cast<Activation>(activation);
  op.norm = optionals.take_norm(norm, eps, op.inputs);
  op.count = optionals.take<int32_t>(flags & kCount, {op.batch});
  op.bias = optionals.take<float>(flags & kBias, {op.outputs});
  op.residual = optionals.take<float>(flags & kResidual, {op.batch, op.tokens, width});
  op.out = out->typed_data();
  const int64_t lines = panel_lines(op.format, op.grid, op.inputs);
  if (!optionals.fit() || !has_shape(panels, {(op.outputs + kPanel - 1) / kPanel, lines, kPanel})) {
    return misfit("linear");
  }
  prefer_huge_pages(op.out, out->size_bytes());
  Pool pool = pool_of(threads);
  kernels_for(isa).linear(op, pool);
  return ffi::Error::Success();
}

bool holds(const Words4& stack, int64_t experts, const Linear& op) {
  const int64_t lines = panel_lines(op.format, op.grid, op.inputs);
  return has_shape(stack, {experts, (op.outputs + kPanel - 1) / kPanel, lines, kPanel});
}

// The results after `out` are scratch memory.
ffi::Error run_experts(ffi::ThreadPool threads, Floats3 x, Ints3 chosen, Floats3 shares, Words4 up,
                       Words4 down, ffi::RemainingArgs rest, ffi::Result<Floats3> out,
                       ffi::Result<Floats4> inner, ffi::Result<Floats4> outputs,
                       ffi::Result<Ints3> order, ffi::Result<Ints1> ends, int32_t isa,
                       FormatCode up_format, FormatCode down_format, int32_t activation,
                       float limit, float alpha, int32_t flags, int32_t norm, float eps) {
  Optionals optionals(rest);
  const int64_t batch = x.dimensions()[0], tokens = x.dimensions()[1], width = out->dimensions()[2];
  Experts op{};
  op.experts = ends->dimensions()[0];
  op.per_token = order->dimensions()[2];
  op.up.batch = batch;
  op.up.tokens = tokens;
  op.up.inputs = x.dimensions()[2];
  op.up.gated = flags & kGated;
  op.down.inputs = inner->dimensions()[3];
  op.up.outputs = op.up.gated ? 2 * op.down.inputs : op.down.inputs;
  op.down.outputs = width;
  op.up.x = x.typed_data();
  op.down.x = op.up.out = inner->typed_data();
  op.down.out = outputs->typed_data();
  op.up.panels = up.typed_data();
  op.down.panels = down.typed_data();
  set_format(op.up, up_format.begin());
  set_format(op.down, down_format.begin());
  op.up.activation = static_cast<Activation>(activation);
  op.up.limit = limit;
  op.up.alpha = alpha;
  op.up.norm = optionals.take_norm(norm, eps, op.up.inputs);
  op.up.count = optionals.take<int32_t>(flags & kCount, {batch});
  op.up.bias = optionals.take<float>(flags & kBias, {op.experts, op.up.outputs});
  op.down.bias = optionals.take<float>(flags & kDownBias, {op.experts, width});
  op.residual = optionals.take<float>(flags & kResidual, {batch, tokens, width});
  op.chosen = chosen.typed_data();
  op.shares = shares.typed_data();
  op.order = order->typed_data();
  op.ends = ends->typed_data();
  op.out = out->typed_data();
  const auto choices = {batch, tokens, op.per_token};
  if (!optionals.fit() || op.experts == 0 || !holds(up, op.experts, op.up) ||
      !holds(down, op.experts, op.down) || !has_shape(chosen, choices) ||
      !has_shape(shares, choices)) {
    return misfit("experts");
  }
  Pool pool = pool_of(threads);
  kernels_for(isa).experts(op, pool);
  return ffi::Error::Success();
}

bool is_cache(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  return buffer.dimensions().size() == 4 && (type == ffi::F32 || type == ffi::F16);
}

// With a cache that does not fit, `rows_per_pool` is 0.
Storage storage_of(const ffi::AnyBuffer& cache, const Ints2& table, bool is_paged) {
  const int64_t batch = table.dimensions()[0], width = table.dimensions()[1];
  const int64_t pools = cache.dimensions()[0], stored = cache.dimensions()[2];
  const bool fits = is_paged ? pools > 0 && batch % pools == 0 && stored >= kPage : pools == batch;
  return {fits ? (is_paged ? batch / pools : 1) : 0, stored,
          is_paged ? table.typed_data() : nullptr, width};
}

int64_t capacity_of(const Storage& storage) {
  return storage.table ? storage.table_width * kPage : storage.stored;
}

// A call that writes to the cache has two more results, which alias `keys` and `values`.
ffi::Error run_attention(ffi::ThreadPool threads, Floats5 qkv, ffi::AnyBuffer keys,
                         ffi::AnyBuffer values, Ints1 length, Ints1 start, Ints1 count,
                         Ints2 parents, Ints2 table, ffi::RemainingArgs rest,
                         ffi::Result<Floats3> out, ffi::RemainingRets written, int32_t isa,
                         float scale, int32_t window,
                         float soft_cap, int32_t rotated, int32_t query_norm, float query_eps,
                         int32_t key_norm, float key_eps, int32_t value_norm, float value_eps,
                         int32_t kv_parts, bool is_ring, bool is_causal, bool shares_window,
                         bool has_sinks, int32_t reach) {
  if (!is_cache(keys) || keys.element_type() != values.element_type()) return misfit("attention");
  Optionals optionals(rest);
  Attention op;
  op.batch = qkv.dimensions()[0];
  op.tokens = qkv.dimensions()[1];
  op.heads = qkv.dimensions()[2];
  op.kv_parts = kv_parts;
  op.group = qkv.dimensions()[3] - kv_parts;
  op.depth = qkv.dimensions()[4];
  op.storage = storage_of(keys, table, table.dimensions()[1] > 0);
  op.capacity = capacity_of(op.storage);
  op.is_ring = is_ring;
  op.is_causal = is_causal;
  op.shares_window = shares_window;
  op.slots = parents.dimensions()[1];
  op.qkv = qkv.typed_data();
  op.keys = keys.untyped_data();
  op.values = values.untyped_data();
  op.is_float16 = keys.element_type() == ffi::F16;
  op.length = length.typed_data();
  op.start = start.typed_data();
  op.count = count.typed_data();
  op.parents = parents.typed_data();
  op.query_norm = optionals.take_norm(query_norm, query_eps, op.depth);
  op.key_norm = optionals.take_norm(key_norm, key_eps, op.depth);
  op.value_norm = optionals.take_norm(value_norm, value_eps, op.depth);
  op.sinks = optionals.take<float>(has_sinks, {op.heads, op.group});
  op.reach = reach;
  op.position_bias = optionals.take<float>(reach, {op.heads, op.group, 2 * op.reach + 1});
  op.rotated = rotated;
  op.cos = optionals.take<float>(rotated, {op.batch, op.tokens, rotated / 2});
  op.sin = optionals.take<float>(rotated, {op.batch, op.tokens, rotated / 2});
  op.scale = scale;
  op.window = window;
  op.soft_cap = soft_cap;
  op.out = out->typed_data();
  const auto cache = {keys.dimensions()[0], op.heads, op.storage.stored, op.depth};
  if (!optionals.fit() || rotated > op.depth || written.size() != (kv_parts ? 2 : 0) ||
      !has_shape(keys, cache) || !has_shape(values, cache) || !has_shape(length, {op.batch}) ||
      !has_shape(start, {op.batch}) || !has_shape(count, {op.batch}) ||
      !has_shape(parents, {op.batch, op.slots}) || table.dimensions()[0] != op.batch ||
      op.storage.rows_per_pool == 0) {
    return misfit("attention");
  }
  Pool pool = pool_of(threads);
  kernels_for(isa).attention(op, pool);
  return ffi::Error::Success();
}

// A cache that is no ring is paged, if there is a table.
ffi::Error run_keep_path(Ints1 length, Ints2 path, Ints1 count, Ints2 table, ffi::RemainingArgs,
                         ffi::RemainingRets caches, ffi::Span<const int32_t> is_ring) {
  const int64_t batch = path.dimensions()[0], steps = path.dimensions()[1];
  if (!has_shape(length, {batch}) || !has_shape(count, {batch}) ||
      table.dimensions()[0] != batch || is_ring.size() != caches.size()) {
    return misfit("keep_path");
  }
  for (size_t c = 0; c < caches.size(); ++c) {
    auto result = caches.get<ffi::AnyBuffer>(c);
    if (!result.has_value() || !is_cache(**result)) return misfit("keep_path");
    const ffi::AnyBuffer cache = **result;
    const Storage storage = storage_of(cache, table, !is_ring[c] && table.dimensions()[1] > 0);
    if (storage.rows_per_pool == 0) return misfit("keep_path");
    char* const data = static_cast<char*>(cache.untyped_data());
    const int64_t heads = cache.dimensions()[1], capacity = capacity_of(storage);
    const int64_t bytes = cache.dimensions()[3] * ffi::ByteWidth(cache.element_type());
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t first = length.typed_data()[b];
      for (int64_t i = 0; i < std::min<int64_t>(steps, count.typed_data()[b]); ++i) {
        const int64_t slot = path.typed_data()[b * steps + i];
        if (slot <= i || first < 0 || (is_ring[c] ? slot : first + slot) >= capacity) continue;
        const int64_t from = place_of(storage, b, first + slot);
        const int64_t to = place_of(storage, b, first + i);
        for (int64_t h = 0; h < heads; ++h) {
          char* head = data + (b / storage.rows_per_pool * heads + h) * storage.stored * bytes;
          std::memmove(head + to * bytes, head + from * bytes, bytes);
        }
      }
    }
  }
  return ffi::Error::Success();
}

Rows rows_of(const Floats2& values) { return {values.dimensions()[0], values.dimensions()[1]}; }

ffi::Error run_log_normalizer(ffi::ThreadPool threads, int32_t isa, Floats2 logits,
                              ffi::Result<Floats1> out) {
  const Rows rows = rows_of(logits);
  if (!has_shape(*out, {rows.count})) return misfit("log_normalizer");
  Pool pool = pool_of(threads);
  kernels_for(isa).log_normalizer(rows, logits.typed_data(), out->typed_data(), pool);
  return ffi::Error::Success();
}

ffi::Error run_top_k(ffi::ThreadPool threads, int32_t isa, Floats2 values, ffi::Result<Floats2> top,
                     ffi::Result<Ints2> ids) {
  const Rows rows = rows_of(values);
  const int64_t k = top->dimensions()[1];
  if (k < 1 || k > rows.size || !has_shape(*top, {rows.count, k}) ||
      !has_shape(*ids, {rows.count, k})) {
    return misfit("top_k");
  }
  Pool pool = pool_of(threads);
  kernels_for(isa).top_k(rows, values.typed_data(), k, top->typed_data(), ids->typed_data(), pool);
  return ffi::Error::Success();
}

ffi::Error run_smallest_cover(ffi::ThreadPool threads, int32_t isa, Floats2 gaps, Ints2 weights,
                              Ints1 needed, ffi::Result<Floats1> out) {
  const Rows rows = rows_of(gaps);
  if (!has_shape(weights, {rows.count, rows.size}) || !has_shape(needed, {rows.count}) ||
      !has_shape(*out, {rows.count})) {
    return misfit("smallest_cover");
  }
  Pool pool = pool_of(threads);
  kernels_for(isa).smallest_cover(rows, gaps.typed_data(), weights.typed_data(),
                                  needed.typed_data(), out->typed_data(), pool);
  return ffi::Error::Success();
}

ffi::Error run_gumbel(ffi::ThreadPool threads, int32_t isa, Words2 keys, ffi::Result<Floats2> out) {
  const Rows rows = rows_of(*out);
  if (!has_shape(keys, {rows.count, 2})) return misfit("gumbel");
  Pool pool = pool_of(threads);
  kernels_for(isa).gumbel(rows, keys.typed_data(), out->typed_data(), pool);
  return ffi::Error::Success();
}

auto by_rows() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int32_t>("isa"); }

// XLA allocates the results. Since nothing writes them, the system backs them only as they are used.
ffi::Error run_reserve(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_linear, run_linear,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<Words3>()
                                  .RemainingArgs()
                                  .Ret<Floats3>()
                                  .Attr<int32_t>("isa")
                                  .Attr<FormatCode>("format")
                                  .Attr<int32_t>("activation")
                                  .Attr<int32_t>("flags")
                                  .Attr<int32_t>("norm")
                                  .Attr<float>("eps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_experts, run_experts,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<Ints3>()
                                  .Arg<Floats3>()
                                  .Arg<Words4>()
                                  .Arg<Words4>()
                                  .RemainingArgs()
                                  .Ret<Floats3>()
                                  .Ret<Floats4>()
                                  .Ret<Floats4>()
                                  .Ret<Ints3>()
                                  .Ret<Ints1>()
                                  .Attr<int32_t>("isa")
                                  .Attr<FormatCode>("up_format")
                                  .Attr<FormatCode>("down_format")
                                  .Attr<int32_t>("activation")
                                  .Attr<float>("limit")
                                  .Attr<float>("alpha")
                                  .Attr<int32_t>("flags")
                                  .Attr<int32_t>("norm")
                                  .Attr<float>("eps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_attention, run_attention,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats5>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Ints1>()
                                  .Arg<Ints1>()
                                  .Arg<Ints1>()
                                  .Arg<Ints2>()
                                  .Arg<Ints2>()
                                  .RemainingArgs()
                                  .Ret<Floats3>()
                                  .RemainingRets()
                                  .Attr<int32_t>("isa")
                                  .Attr<float>("scale")
                                  .Attr<int32_t>("window")
                                  .Attr<float>("soft_cap")
                                  .Attr<int32_t>("rotated")
                                  .Attr<int32_t>("query_norm")
                                  .Attr<float>("query_eps")
                                  .Attr<int32_t>("key_norm")
                                  .Attr<float>("key_eps")
                                  .Attr<int32_t>("value_norm")
                                  .Attr<float>("value_eps")
                                  .Attr<int32_t>("kv_parts")
                                  .Attr<bool>("is_ring")
                                  .Attr<bool>("is_causal")
                                  .Attr<bool>("shares_window")
                                  .Attr<bool>("has_sinks")
                                  .Attr<int32_t>("reach"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_keep_path, run_keep_path,
                              ffi::Ffi::Bind()
                                  .Arg<Ints1>()
                                  .Arg<Ints2>()
                                  .Arg<Ints1>()
                                  .Arg<Ints2>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("is_ring"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_log_normalizer, run_log_normalizer,
                              by_rows().Arg<Floats2>().Ret<Floats1>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_top_k, run_top_k,
                              by_rows().Arg<Floats2>().Ret<Floats2>().Ret<Ints2>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_smallest_cover, run_smallest_cover,
                              by_rows().Arg<Floats2>().Arg<Ints2>().Arg<Ints1>().Ret<Floats1>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_gumbel, run_gumbel, by_rows().Arg<Words2>().Ret<Floats2>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specdec_reserve, run_reserve, ffi::Ffi::Bind().RemainingRets());

extern "C" {

int specdec_interface_version() { return kInterfaceVersion; }
int specdec_ffi_major() { return XLA_FFI_API_MAJOR; }
int specdec_ffi_minor() { return XLA_FFI_API_MINOR; }
int specdec_best_isa() { return static_cast<int>(best_isa()); }

void specdec_pack(const char* data, uint32_t* panels, int64_t outputs, int64_t inputs,
                  int64_t output_stride, int64_t input_stride, int64_t source, int64_t isa,
                  const int32_t* format) {
  const Matrix matrix{data,          outputs,      inputs,
                      output_stride, input_stride, static_cast<Source>(source)};
  Linear op{};
  set_format(op, format);
  kernels_for(isa).pack(matrix, op.format, op.grid, panels);
}

}  // extern "C"

#pragma GCC visibility pop

}  // namespace specdec
