// What the library's entry points share. No file that is compiled for an instruction set has it.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>

#include "kernels.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace specdec {
namespace {

namespace ffi = xla::ffi;

using Floats1 = ffi::Buffer<ffi::F32, 1>;
using Floats2 = ffi::Buffer<ffi::F32, 2>;
using Floats3 = ffi::Buffer<ffi::F32, 3>;
using Floats4 = ffi::Buffer<ffi::F32, 4>;
using Floats5 = ffi::Buffer<ffi::F32, 5>;
using Words2 = ffi::Buffer<ffi::U32, 2>;
using Words3 = ffi::Buffer<ffi::U32, 3>;
using Words4 = ffi::Buffer<ffi::U32, 4>;
using Ints1 = ffi::Buffer<ffi::S32, 1>;
using Ints2 = ffi::Buffer<ffi::S32, 2>;
using Ints3 = ffi::Buffer<ffi::S32, 3>;

inline Isa best_isa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

inline const Kernels& kernels_for([[maybe_unused]] int64_t ceiling) {
#if defined(__x86_64__)
  const Isa isa = std::min(best_isa(), static_cast<Isa>(ceiling));
  if (isa == Isa::kAvx512) return avx512_kernels;
  if (isa == Isa::kAvx2) return avx2_kernels;
#endif
  return portable_kernels;
}

inline Pool pool_of(ffi::ThreadPool& threads) {
  auto schedule = [](void* handle, void (*task)(void*), void* argument) {
    static_cast<ffi::ThreadPool*>(handle)->Schedule([=] { task(argument); });
  };
  return {static_cast<int>(threads.num_threads()), &threads, schedule};
}

template <typename Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(dimensions.begin(), dimensions.end(), shape.begin(), shape.end());
}

inline ffi::Error misfit(const std::string& kernel) {
  return ffi::Error::InvalidArgument("The shapes or types of specdec.ops." + kernel +
                                     "'s arguments do not fit each other.");
}

}  // namespace
}  // namespace specdec
