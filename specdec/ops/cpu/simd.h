// Vectors of the instruction set being compiled for, and the operations that differ between sets.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace specdec {
namespace {

#if defined(SPECDEC_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(SPECDEC_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <typename T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
INLINE T plus(T a, T b) {
  return a + b;
}

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

template <typename T = Floats>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Reads up to `count` floats, and gives zeros for the other lanes.
INLINE Floats load_some(const float* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes] = {};
  if (count > 0) __builtin_memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}

INLINE void store_some(float* to, Floats value, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  if (count > 0) __builtin_memcpy(to, lanes, count * sizeof(float));
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat_int(int32_t value) { return value + Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Ints to_ints(Floats value) { return __builtin_convertvector(value, Ints); }
INLINE Floats magnitude(Floats value) { return (Floats)((Words)value & 0x7fffffffu); }
INLINE Floats low_bfloat16(Words pair) { return (Floats)(pair << 16); }
INLINE Floats high_bfloat16(Words pair) { return (Floats)(pair & 0xffff0000u); }

INLINE Ints add_halves(Ints pair) {
#if defined(SPECDEC_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)pair, _mm256_set1_epi16(1));
#else
  return (pair << 16 >> 16) + (pair >> 16);
#endif
}

// Within 2^22 of this number, the floats are the whole numbers, and their bits count up with them.
constexpr float kWholeNumbers = 0x1.8p23f;

// To the nearest whole number, for magnitudes below 2^22.
INLINE Floats round_even(Floats value) { return (value + kWholeNumbers) - kWholeNumbers; }

// The low 22 bits of each word are those of the nearest whole number, for magnitudes below 2^22.
INLINE Words rounded_bits(Floats value) { return (Words)(value + kWholeNumbers); }

// The least power of two that is no less than a positive number.
INLINE float power_of_two_above(float value) {
  const uint32_t bits = (load<uint32_t>(&value) + 0x7fffffu) & 0x7f800000u;
  return load<float>(&bits);
}

// Combines term(First) to term(First + Count - 1) by halves, which keeps the chains short.
template <int Count, int First = 0, typename Term, typename Combine>
INLINE Floats fold_vectors(const Term& term, Combine combine) {
  if constexpr (Count == 1) {
    return term(First);
  } else {
    return combine(fold_vectors<Count / 2, First>(term, combine),
                   fold_vectors<Count - Count / 2, First + Count / 2>(term, combine));
  }
}

template <typename T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

// Folds the lanes by halves, in a fixed order. `combine` takes vectors of any length, and numbers.
template <typename T, typename Vector, typename Combine>
INLINE T fold(Vector value, Combine combine) {
  constexpr int kHalf = sizeof value / sizeof(T) / 2;
  if constexpr (kHalf == 1) {
    return combine(value[0], value[1]);
  } else {
    typename VectorOf<T, kHalf>::Type halves[2];
    store(halves, value);
    return fold<T>(combine(halves[0], halves[1]), combine);
  }
}

INLINE float sum_lanes(Floats value) {
  return fold<float>(value, [](auto a, auto b) { return a + b; });
}

INLINE float max_lanes(Floats value) {
  return fold<float>(value, [](auto a, auto b) { return max(a, b); });
}

// Each instruction set defines:
//
//   fma(a, b, c)          a * b + c. The compiler fuses nothing by itself.
//   transpose(rows)       Of a square of kLanes vectors.
//   dot_int16(sums, w, x) For two sums and two w, adds two products of 16-bit numbers to each lane.
//
// All but AVX2, which has byte_products_avx2.h, also define:
//
//   Int8Weights           A vector of signed bytes, made ready for dot_int8.
//   dot_int8(sum, w, x)   Adds four products to each lane, as if w were greater by kInt8Offset.
//   dot_levels(sum, w, x) The same for bytes below 128, with no offset.
//   kSplitsSums           Whether such a sum is two of 16 bits, which add_halves must join.

#if defined(SPECDEC_AVX512)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE void transpose(Floats (&rows)[kLanes]) {
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  UNROLL for (int round = 0; round < 4; ++round) {
    Floats zipped[kLanes];
    UNROLL for (int i = 0; i < 8; ++i) {
      zipped[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
      zipped[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)(low + 8), rows[i + 8]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

INLINE void dot_int16(Ints* sums, const Ints* w, Ints x) {
  // With the intrinsic, GCC copies each sum to another register and back, and spills.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums[0]) : "v"(w[0]), "v"(x));
  asm("vpdpwssd %2, %1, %0" : "+v"(sums[1]) : "v"(w[1]), "v"(x));
}

constexpr int kInt8Offset = 128;
constexpr bool kSplitsSums = false;

struct Int8Weights {
  Words offset;
  static INLINE Int8Weights from(Words bytes) { return {bytes ^ 0x80808080u}; }
};

INLINE Ints dot_levels(Ints sum, Words w, Ints x) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}

INLINE Ints dot_int8(Ints sum, Int8Weights w, Ints x) { return dot_levels(sum, w.offset, x); }

#elif defined(SPECDEC_AVX2)

constexpr bool kSplitsSums = true;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE void transpose(Floats (&rows)[kLanes]) {
  Floats pairs[kLanes], quads[kLanes];
  UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  UNROLL for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

INLINE void dot_int16(Ints* sums, const Ints* w, Ints x) {
  // Zen 3 spreads this order over its pipes better than product and sum in turn.
  Ints product;
  asm volatile("vpmaddwd %3, %4, %2; vpmaddwd %3, %5, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
               : "+x"(sums[0]), "+x"(sums[1]), "=&x"(product), "+&x"(x)
               : "x"(w[0]), "x"(w[1]));
}

#else

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE void transpose(Floats (&rows)[kLanes]) {
  const Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = Floats{a[i], b[i], c[i], d[i]};
}

INLINE void dot_int16(Ints* sums, const Ints* w, Ints x) {
  UNROLL for (int i = 0; i < 2; ++i) {
#if defined(__x86_64__)
    sums[i] += (Ints)_mm_madd_epi16((__m128i)w[i], (__m128i)x);
    asm("" : "+x"(sums[i]));
#else
    sums[i] += (w[i] << 16 >> 16) * (x << 16 >> 16) + (w[i] >> 16) * (x >> 16);
#endif
  }
}

constexpr int kInt8Offset = 0;

struct Int8Weights {
  Words bytes;
  static INLINE Int8Weights from(Words bytes) { return {bytes}; }
};

#if defined(__ARM_FEATURE_DOTPROD)

constexpr bool kSplitsSums = false;

INLINE Ints dot_levels(Ints sum, Words w, Ints x) {
  return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
}

INLINE Ints dot_int8(Ints sum, Int8Weights w, Ints x) { return dot_levels(sum, w.bytes, x); }

#else

constexpr bool kSplitsSums = true;

INLINE Ints dot_levels(Ints sum, Words w, Ints x) {
  const Shorts a = (Shorts)w, b = (Shorts)x;
  const Shorts pairs = (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8);
  return (Ints)((UnsignedShorts)sum + (UnsignedShorts)pairs);
}

INLINE Ints dot_int8(Ints sum, Int8Weights w, Ints x) {
  return sum + add_halves(dot_levels(Ints{}, w.bytes, x));
}

#endif
#endif

// The number in each word's lowest four bits: a sign, two bits of exponent and one of mantissa.
INLINE Floats widen_e2m1(Words code) {
#if defined(SPECDEC_AVX512)
  const Floats values = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
  return _mm512_permutexvar_ps((__m512i)code, values);
#elif defined(SPECDEC_AVX2)
  // The shift that places the sign brings the other three bits along, so the table cancels them.
  const Floats sizes = {0, .5f, 1, 1.5f, 2, 3, 4, 6};
  const Words table = (Words)sizes ^ Words{0, 1, 2, 3, 4, 5, 6, 7} << 28;
  return (Floats)((Words)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)code) ^ code << 28);
#else
  // Read as normal numbers, the two smallest are 0.5 and 0.75.
  const Floats normal = (Floats)(((code & 7u) << 22) + (126u << 23));
  return (Floats)((Words)min(normal, normal + normal - 1.f) | (code & 8u) << 28);
#endif
}

// The same for the lowest eight bits, with four of exponent and three of mantissa. Not for NaN.
INLINE Floats widen_e4m3(Words code) {
  const Floats normal = (Floats)(((code & 0x7fu) << 20) + (120u << 23));
  return (Floats)((Words)min(normal, normal + normal - 0x1p-6f) | (code & 0x80u) << 24);
}

// sum = fma(a, b, sum), in the register that holds `sum`. Left to itself, GCC reorders a tile's
// products and moves their results about, until sums spill.
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(SPECDEC_AVX512) || defined(SPECDEC_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#if defined(__x86_64__)
  asm("" : "+x"(sum));
#endif
#endif
}

}  // namespace
}  // namespace specdec
