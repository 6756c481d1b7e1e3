// Lays a matrix out in panels, quantizing it on the way. Here a vector's lanes are outputs.
#pragma once

#include "entries.h"
#include "products.h"

namespace specdec {
namespace {

// To nearest, ties to even, in the low half of each word.
INLINE Words to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : bits >> 16 | 0x40u;
}

// One output's weights from `input` on, with zeros beyond the matrix.
INLINE Floats read_weights(const Matrix& m, int64_t output, int64_t input) {
  const int64_t size = m.source == Source::kFloat32 ? 4 : 2;
  const int64_t count = output < m.outputs ? min<int64_t>(kLanes, m.inputs - input) : 0;
  if (count <= 0) return Floats{};
  const char* from = m.data + output * m.output_stride + input * m.input_stride;
  char gathered[sizeof(Floats)];
  if (count < kLanes || m.input_stride != size) {
    store(gathered, Floats{});
    for (int64_t i = 0; i < count; ++i, from += m.input_stride) {
      size == 4 ? store(gathered + 4 * i, load<uint32_t>(from))
                : store(gathered + 2 * i, load<uint16_t>(from));
    }
    from = gathered;
  }
  if (size == 4) return load(from);
  const Halves halves = load<Halves>(from);
  if (m.source == Source::kFloat16) return widen_float16(halves);
  return low_bfloat16(__builtin_convertvector(halves, Words));
}

INLINE Floats reciprocal(Floats scale) {
  return magnitude(scale) > 1e-37f ? 1.f / scale : Floats{};
}

INLINE Floats level_of(Floats weight, Floats inverse, float low, float high) {
  return round_even(min(max(weight * inverse, splat(low)), splat(high)));
}

// Of the first few bfloat16 scales that clip no weight, the one with the least squared error.
Floats int8_scale(const Floats* group) {
  constexpr uint32_t kScales = 6;
  Floats peak{};
  for (int i = 0; i < kGroup; ++i) peak = max(peak, magnitude(group[i]));
  const Floats least = high_bfloat16((Words)(peak / 127.f) + 0xffffu);
  Floats best_scale = least, best_error = splat(__builtin_inff());
  for (uint32_t step = 0; step < kScales; ++step) {
    const Floats scale = (Floats)((Words)least + (step << 16)), inverse = reciprocal(scale);
    const auto square = [&](int i) INLINE_LAMBDA {
      const Floats level = group[i] * inverse, miss = round_even(level) - level;
      return miss * miss;
    };
    const Floats ratio = scale / least;  // Unlike the scale, it can be squared safely.
    const Floats error = fold_vectors<kGroup>(square, plus<Floats>) * ratio * ratio;
    best_scale = error < best_error ? scale : best_scale;
    best_error = min(error, best_error);
  }
  return best_scale;
}

void encode_int8_strip(const Floats* weights, uint32_t* lines) {
  Words scales{};
  uint32_t* line = lines + kPanel;
  for (int g = 0; g < kStrip / kGroup; ++g, weights += kGroup) {
    Floats scale = int8_scale(weights);
    const Floats inverse = reciprocal(scale);
    for (int k = 0; k < kGroup; k += 4, line += kPanel) {
      Words word{};
      UNROLL for (int i = 0; i < 4; ++i) {
        const Floats weight = weights[k + i];
        word |= ((Words)to_ints(level_of(weight, inverse, -127, 127)) & 0xffu) << 8 * i;
        scale += weight - weight;  // A weight that is not finite must not pass for a number.
      }
      store(line, word);
    }
    scales |= to_bfloat16(scale) << 16 * g;
  }
  store(lines, scales);
}

// With a power of two that puts the peak in [4, 8), weights that were MXFP4 keep their values.
void encode_mxfp4_strip(const Floats* weights, uint32_t* lines) {
  constexpr float kMidpoints[] = {.25f, .75f, 1.25f, 1.75f, 2.5f, 3.5f, 5.f};  // As in packing.py.
  Words scales{};
  uint32_t* line = lines + kPanel;
  for (int g = 0; g < kStrip / kGroup; ++g, weights += kGroup) {
    Floats peak{};
    for (int i = 0; i < kGroup; ++i) peak = max(peak, magnitude(weights[i]));
    Floats scale = (Floats)((Words)peak & 0x7f800000u) * .25f;
    const Floats inverse = reciprocal(scale);
    for (int k = 0; k < kGroup; k += 8, line += kPanel) {
      Words word{};
      UNROLL for (int i = 0; i < 8; ++i) {
        const Floats weight = weights[k + i], size = magnitude(weight) * inverse;
        Words code = (Words)weight >> 31 << 3;
        UNROLL for (const float midpoint : kMidpoints) code -= (Words)(size > midpoint);
        word |= code << 4 * i;
        scale += weight - weight;
      }
      store(line, word);
    }
    scales |= to_bfloat16(scale) << 16 * g;
  }
  store(lines, scales);
}

// The least power of two that keeps all of an output's groups within kInt16WeightNorm. With such a
// scale, only the smallest few percent of bfloat16 weights are rounded at all.
float int16_scale(const Matrix& m, int64_t output) {
  float largest = 1e-30f;  // Far above the squares that vanish.
  for (int64_t first = 0; first < m.inputs; first += kInt16Group) {
    Floats squares{};
    for (int k = 0; k < kInt16Group; k += kLanes) {
      const Floats weights = read_weights(m, output, first + k);
      squares += weights * weights;
    }
    const float sum = sum_lanes(squares);
    if (sum - sum != 0) return __builtin_nanf("");
    largest = max(largest, sum);
  }
  return power_of_two_above(__builtin_sqrtf(largest) / kInt16WeightNorm);
}

void encode_int16_strip(const Floats* weights, Floats scale, uint32_t* lines) {
  const Floats inverse = 1.f / scale;
  for (int k = 0; k < kStrip; k += 2, lines += kPanel) {
    const Words even = rounded_bits(weights[k] * inverse);
    const Words odd = rounded_bits(weights[k + 1] * inverse);
    store(lines, (even & 0xffffu) | odd << 16);
  }
}

// A step and a shift for one group, with weights counted in units of the block's scale, plus 128.
struct Steps {
  Floats step, shift;

  INLINE Floats top(float levels) const {
    return min(splat(levels), to_floats(to_ints((255.f - 4.f * shift) / step)));
  }

  INLINE Floats level(Floats units, Floats inverse, Floats top) const {
    return round_even(min(max((units - 4.f * shift) * inverse, Floats{}), top));
  }
};

// Of the grids near the one that spans the group, that with the least error. As in llama.cpp, large
// weights count for more.
Steps best_steps(const Floats* units, float top, float longest) {
  Floats low = units[0], high = low, squares{}, costs[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    low = min(low, units[i]), high = max(high, units[i]);
    squares += (units[i] - 128.f) * (units[i] - 128.f);
  }
  for (int i = 0; i < kLanes; ++i) squares[i] = __builtin_sqrtf(squares[i] / kGroup);
  for (int i = 0; i < kGroup; ++i) costs[i] = squares + magnitude(units[i] - 128.f) + 1.f;
  Steps best{splat(1), splat(32)};
  Floats least = splat(__builtin_inff());
  for (int longer = -1; longer <= 1; ++longer) {
    const Floats spanning = round_even((high - low) / top) + static_cast<float>(longer);
    const Floats step = min(max(spanning, splat(1)), splat(longest)), inverse = 1.f / step;
    const Floats centered = round_even((low + high - step * top) / 8.f);
    for (int higher = -2; higher <= 2; ++higher) {
      const Floats shift = centered + static_cast<float>(higher);
      const Steps tried{step, min(max(shift, Floats{}), splat(63))};
      const Floats last = tried.top(top), start = 4.f * tried.shift;
      Floats error{};
      for (int i = 0; i < kGroup; ++i) {
        const Floats miss = tried.level(units[i], inverse, last) * step - (units[i] - start);
        error += costs[i] * miss * miss;
      }
      best = {error < least ? step : best.step, error < least ? tried.shift : best.shift};
      least = min(error, least);
    }
  }
  return best;
}

void encode_stepped_block(Floats* weights, int inputs, const Grid& grid, uint32_t* header) {
  const float top = (1 << grid.bits) - 1, longest = 256 >> grid.bits;
  Floats peak{}, spoiled{};
  for (int k = 0; k < inputs; ++k) {
    peak = max(peak, magnitude(weights[k])), spoiled += weights[k] - weights[k];
  }
  const Floats scale = high_bfloat16((Words)(peak / 127.f) + 0xffffu), inverse = reciprocal(scale);
  for (int k = 0; k < inputs; ++k) {
    weights[k] = spoiled == 0 ? weights[k] * inverse + 128.f : Floats{};
  }
  Words first = to_bfloat16(scale + spoiled) << 16, steps{}, shifts{};
  uint32_t* lines = header + grid.header_lines * kPanel;
  for (int g = 0; g < inputs / kGroup; ++g, weights += kGroup, lines += grid.bits * kPanel) {
    const Steps best = best_steps(weights, top, longest);
    const Words shift = (Words)to_ints(best.shift);
    first |= (shift & 3u) << 2 * g, shifts |= shift >> 2 << 4 * g;
    steps |= (Words)to_ints(best.step - 1.f) << 4 * g;
    const Floats per_step = 1.f / best.step, last = best.top(top);
    const int width = grid.bits - 4;  // Of the second plane.
    Words planes[6] = {};
    for (int k = 0; k < kGroup; ++k) {
      const Words level = (Words)to_ints(best.level(weights[k], per_step, last)) << k % 4 * 8;
      const int quad = k / 4;
      planes[quad / 2] |= (level & 0x0f0f0f0fu) << quad % 2 * 4;
      planes[4 + quad * width / 8] |= (level >> 4 & 0x0f0f0f0fu) << quad * width % 8;
    }
    for (int i = 0; i < grid.bits; ++i) store(lines + i * kPanel, planes[i]);
  }
  store(header, first), store(header + kPanel, steps), store(header + 2 * kPanel, shifts);
}

void read_inputs(const Matrix& m, int64_t output, int64_t input, int count, Floats* weights) {
  for (int k = 0; k < count; k += kLanes) {
    Floats square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read_weights(m, output + i, input + k);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) weights[k + i] = square[i];
  }
}

void pack_blocks(const Matrix& m, int64_t output, const Grid& grid, uint32_t* lines) {
  Floats weights[kBlock];
  for (int64_t input = 0; input < m.inputs; input += kBlock) {
    const int count = min<int64_t>(kBlock, round_up(m.inputs - input, kStrip));
    read_inputs(m, output, input, count, weights);
    encode_stepped_block(weights, count, grid, lines);
    lines += panel_lines(Format::kStepped, grid, count) * kPanel;
  }
}

void pack_strip(const Matrix& m, int64_t output, int64_t input, Format format,
                const uint32_t* end_lines, uint32_t* lines) {
  Floats weights[kStrip];
  read_inputs(m, output, input, kStrip, weights);
  switch (format) {
    case Format::kFloat32:
      for (int k = 0; k < kStrip; ++k) store(lines + k * kPanel, weights[k]);
      return;
    case Format::kBfloat16:
      for (int k = 0; k < kStrip; k += 2) {
        store(lines + k / 2 * kPanel, to_bfloat16(weights[k]) | to_bfloat16(weights[k + 1]) << 16);
      }
      return;
    case Format::kInt16:
      return encode_int16_strip(weights, load(end_lines), lines);
    case Format::kInt8:
      return encode_int8_strip(weights, lines);
    case Format::kMxfp4:
      return encode_mxfp4_strip(weights, lines);
    default:  // Published levels are not made from floats. ops/grids.py lays them out.
      return;
  }
}

void pack(const Matrix& m, Format format, const Grid& grid, uint32_t* panels) {
  const int64_t strips = divide_up(m.inputs, kStrip);
  const int64_t panel_words = panel_lines(format, grid, m.inputs) * kPanel;
  for (int64_t output = 0; output < round_up(m.outputs, kPanel); output += kLanes) {
    uint32_t* lines = panels + output / kPanel * panel_words + output % kPanel;
    if (format == Format::kStepped) {
      pack_blocks(m, output, grid, lines);
      continue;
    }
    uint32_t* end_lines = lines + strips * strip_words(format);
    if (format == Format::kInt16) {
      for (int i = 0; i < kLanes; ++i) store(end_lines + i, int16_scale(m, output + i));
    }
    for (int64_t s = 0; s < strips; ++s) {
      pack_strip(m, output, s * kStrip, format, end_lines, lines + s * strip_words(format));
    }
  }
}

}  // namespace
}  // namespace specdec
