// Activations and norms. A lane's result never depends on its place in the vector.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace specdec {
namespace {

template <int N>
INLINE Floats polynomial(Floats x, const float (&highest_first)[N]) {
  Floats y = splat(highest_first[0]);
  UNROLL for (int i = 1; i < N; ++i) y = fma(y, x, splat(highest_first[i]));
  return y;
}

// Exactly 0 below -87, and no more than e^88.
INLINE Floats exponential(Floats x) {
  const Floats bounded = min(splat(88.f), max(splat(-87.f), x));
  const Floats twos = round_even(bounded * 1.44269504f);
  // ln 2 comes in two parts; the first has few enough bits to multiply exactly.
  const Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), bounded));
  const Floats series =
      polynomial(rest, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  const Floats y = series * (Floats)((Words)(to_ints(twos) + 127) << 23);
  return x < -87.f ? Floats{} : y;
}

INLINE Floats hyperbolic_tangent(Floats x) { return 1.f - 2.f / (exponential(x + x) + 1.f); }

// The standard normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
  const Floats z = magnitude(x) * 0.70710678f;
  const Floats t = 1.f / (1.f + 0.3275911f * z);
  const Floats series =
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  const Floats tail = 0.5f * t * series * exponential(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1.f + exponential(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:
      return x / (1.f + exponential(-1.59576912f * x * (1.f + 0.044715f * x * x)));
    case Activation::kRelu:
      return max(Floats{}, x);
    default:
      return x;
  }
}

INLINE Floats clamped_swiglu(Floats gate, Floats up, float limit, float alpha) {
  gate = min(splat(limit), gate);
  up = min(splat(limit), max(splat(-limit), up));
  return gate / (1.f + exponential(-alpha * gate)) * (up + 1.f);
}

// Writes `size` floats to `out`: `x` normalized, or as it is if there is no norm.
void normalize(const Norm& norm, const float* x, int64_t size, float* out) {
  if (!norm.scale) {
    __builtin_memcpy(out, x, size * sizeof(float));
    return;
  }
  if (norm.center) {
    Floats total{};
    for (int64_t i = 0; i < size; i += kLanes) total += load_some(x + i, size - i);
    const float mean = sum_lanes(total) / size;
    for (int64_t i = 0; i < size; ++i) out[i] = x[i] - mean;
    x = out;
  }
  Floats squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats part = load_some(x + i, size - i);
    squares = fma(part, part, squares);
  }
  const float factor = 1.f / __builtin_sqrtf(sum_lanes(squares) / size + norm.eps);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor * norm.scale[i];
  if (norm.bias) {
    for (int64_t i = 0; i < size; ++i) out[i] += norm.bias[i];
  }
}

}  // namespace
}  // namespace specdec
