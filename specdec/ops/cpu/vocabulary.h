// Passes over the vocabulary, a row at a time. ops/reductions.py says what each computes.
#pragma once

#include "elementwise.h"
#include "threads.h"

namespace specdec {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kSpan = 8 * kLanes;

template <typename Body>
void for_each_row(const Rows& rows, Pool& pool, const Body& body) {
  parallel_for(pool, rows.count, 4 * rows.count * rows.size, body);
}

// Combines the vectors of the span that starts at `first`. Beyond the row's end, values are -inf.
template <typename Term, typename Combine>
INLINE Floats fold_span(const float* row, int64_t first, int64_t size, const Term& term,
                        Combine combine) {
  float padded[kSpan];
  const float* span = row + first;
  if (first + kSpan > size) {
    for (int i = 0; i < kSpan; ++i) padded[i] = first + i < size ? span[i] : -kInfinity;
    span = padded;
  }
  const auto vector = [&](int v) { return term(load(span + v * kLanes)); };
  return fold_vectors<kSpan / kLanes>(vector, combine);
}

INLINE Floats span_peaks(const float* row, int64_t first, int64_t size) {
  const auto without_nan = [](Floats x) { return max(x, splat(-kInfinity)); };
  return fold_span(row, first, size, without_nan, max<Floats>);
}

void log_normalizer(const Rows& rows, const float* logits, float* out, Pool& pool) {
  for_each_row(rows, pool, [&, size = rows.size](int64_t r) {
    const float* row = logits + r * size;
    Floats peaks = splat(-kInfinity);
    for (int64_t i = 0; i < size; i += kSpan) peaks = max(peaks, span_peaks(row, i, size));
    const float peak = max_lanes(peaks);
    const auto odds = [peak](Floats x) { return exponential(x - peak); };
    double total = 0;  // In float32, the tail would vanish beside the top token.
    for (int64_t i = 0; i < size; i += kSpan) {
      total += sum_lanes(fold_span(row, i, size, odds, plus<Floats>));
    }
    out[r] = peak + static_cast<float>(__builtin_log(total));
  });
}

// Ties go to the lowest id, and NaN counts as -inf.
void top_k(const Rows& rows, const float* values, int64_t k, float* tops, int32_t* all_ids,
           Pool& pool) {
  for_each_row(rows, pool, [&, size = rows.size](int64_t r) {
    const float* row = values + r * size;
    float* top = tops + r * k;
    int32_t* ids = all_ids + r * k;
    for (int64_t first = 0; first < size; first += kSpan) {
      if (first >= k && max_lanes(span_peaks(row, first, size)) <= top[k - 1]) continue;
      for (int64_t i = first; i < min(first + kSpan, size); ++i) {
        const float value = max(row[i], -kInfinity);
        if (i >= k && value <= top[k - 1]) continue;
        int64_t at = min(i, k - 1);
        for (; at > 0 && top[at - 1] < value; --at) top[at] = top[at - 1], ids[at] = ids[at - 1];
        top[at] = value, ids[at] = i;
      }
    }
  });
}

// Decides a gap's bits from the top, a digit at a time, by the weight that each digit's value has.
void smallest_cover(const Rows& rows, const float* gaps, const int32_t* weights,
                    const int32_t* needed, float* out, Pool& pool) {
  constexpr int kDigit = 11;
  constexpr uint32_t kInfinityBits = 0x7f800000u;
  for_each_row(rows, pool, [&, size = rows.size](int64_t r) {
    struct Entry {
      uint32_t bits;
      int32_t weight;
    };
    Entry* left = reinterpret_cast<Entry*>(scratch(Use::kWorker, size * sizeof(Entry)));
    for (int64_t i = 0; i < size; ++i) {
      left[i] = {load<uint32_t>(gaps + r * size + i) & 0x7fffffffu, weights[r * size + i]};
    }
    int64_t count = size, missing = needed[r];
    uint32_t found = 0;
    for (int shift = 2 * kDigit - 2; shift > -kDigit; shift -= kDigit) {
      const int low = max(shift, 0), digits = 1 << (kDigit + shift - low);
      int64_t totals[1 << kDigit] = {}, kept = 0;
      for (int64_t i = 0; i < count; ++i) totals[(left[i].bits - found) >> low] += left[i].weight;
      int digit = 0;
      while (digit + 1 < digits && totals[digit] < missing) missing -= totals[digit++];
      found += digit << low;
      for (int64_t i = 0; i < count; ++i) {
        if (left[i].bits >> low == found >> low) left[kept++] = left[i];
      }
      count = kept;
    }
    store(out + r, min(found, kInfinityBits));
  });
}

// For positive, normal numbers.
INLINE Floats logarithm(Floats x) {
  const Ints twos = ((Ints)x - 0x3f3504f3) >> 23;  // What is left lies within a factor √2 of 1.
  const Floats rest = (Floats)((Words)x - ((Words)twos << 23)), z = (rest - 1.f) / (rest + 1.f);
  const Floats series = polynomial(z * z, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  return fma(to_floats(twos), splat(0.693147181f), z * series);
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011) of the counters (0, index), folded to a word.
template <int N>
INLINE void threefry(const uint32_t* key, Words (&indices)[N]) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bdau};
  UNROLL for (Words& b : indices) {
    Words a = Words{} + keys[0];
    b += keys[1];
    UNROLL for (uint32_t step = 1; step <= 5; ++step) {
      UNROLL for (const int by : kRotations[(step - 1) % 2]) {
        a += b, b = (b << by | b >> (32 - by)) ^ a;
      }
      a += keys[step % 3], b += keys[(step + 1) % 3] + step;
    }
    b ^= a;
  }
}

// The draws of `jax.random.gumbel`, but for the rounding of the logarithms.
void gumbel(const Rows& rows, const uint32_t* keys, float* out, Pool& pool) {
  constexpr int kChains = 4;
  Words lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  for_each_row(rows, pool, [&, size = rows.size](int64_t r) {
    for (int64_t first = 0; first < size; first += kChains * kLanes) {
      Words bits[kChains];
      UNROLL for (int v = 0; v < kChains; ++v) bits[v] = lanes + uint32_t(first + v * kLanes);
      threefry(keys + 2 * r, bits);
      UNROLL for (int v = 0; v < kChains; ++v) {
        const Floats uniform = max(to_floats((Ints)(bits[v] >> 9)) * 0x1p-23f, splat(0x1p-126f));
        const int64_t at = first + v * kLanes;
        if (at < size) store_some(out + r * size + at, -logarithm(-logarithm(uniform)), size - at);
      }
    }
  });
}

}  // namespace
}  // namespace specdec
