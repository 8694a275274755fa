// One AdamW step in one pass over memory. kernels/base/adamw.py describes the moments' codes.
#pragma once

#include "kernels/elementwise.h"

namespace fewbits::FEWBITS_ISA {

constexpr int32_t kOneBits = 127 << 23, kFloatExponent = 255 << 23;
constexpr uint32_t kNoiseStep = 0x9E3779B9;  // 2^32 / the golden ratio, which spreads noise evenly
constexpr uint32_t kNoiseStride = kLanes * kNoiseStep;

FEWBITS_INLINE F32 sqrt(F32 x) {
  FEWBITS_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

FEWBITS_INLINE I32 magnitude_bits(F32 x) { return I32(x) & 0x7FFFFFFF; }
FEWBITS_INLINE I32 truncated(F32 x) { return __builtin_convertvector(x, I32); }

FEWBITS_INLINE int32_t greatest_lane(I32 lanes) {
  FEWBITS_UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    lanes = max(lanes, I32(shuffle(F32(lanes), F32(lanes), lane_numbers() ^ width)));
  }
  return lanes[0];
}

// Each of these structs is one way to store a moment. `encode` rounds stochastically with 16 random
// bits. Codes that have a block scale decode to at most 2^kMaxExponent; for the others it is 0.
struct Float32Codes {
  using Code = uint32_t;
  static constexpr int kMaxExponent = 0;
  static FEWBITS_INLINE F32 decode(const Code* codes) { return load<F32>(codes); }
  static FEWBITS_INLINE I32 encode(F32 x, I32) { return I32(x); }
};

struct Bfloat16Codes {
  using Code = uint16_t;
  static constexpr int kMaxExponent = 0;
  static FEWBITS_INLINE F32 decode(const Code* codes) {
    return load_bfloat16(reinterpret_cast<const uint8_t*>(codes));
  }
  static FEWBITS_INLINE I32 encode(F32 x, I32 noise) { return I32((U32(x) + U32(noise)) >> 16); }
};

struct E4m3Codes {
  using Code = uint8_t;
  static constexpr int kMaxExponent = 8;
  static FEWBITS_INLINE F32 decode(const Code* codes) {
    const I32 code = load_signed_bytes(codes), size = code & 127;
    const I32 bits = size < 8 ? I32(to_float(size) * 0x1p-9f) : (size + (120 << 3)) << 20;
    return F32(bits | (code & INT32_MIN));
  }
  static FEWBITS_INLINE I32 encode(F32 x, I32 noise) {
    const I32 size = magnitude_bits(x), first_normal = splat(121 << 23);
    const I32 small = (truncated(F32(min(size, first_normal)) * 0x1p25f) + noise) >> 16;
    const I32 code = size < first_normal ? small : ((size + (noise << 4)) >> 20) - (120 << 3);
    return x < 0 ? code | 128 : code;
  }
};

// An int8 code stands for about its own square. Doubling a float's bits squares it exactly at
// powers of two, and interpolates linearly between them.
struct SquaredCodes {
  using Code = uint8_t;
  static constexpr int kMaxExponent = 14;
  static FEWBITS_INLINE F32 decode(const Code* codes) {
    const U32 code = U32(to_float(load_signed_bytes(codes)));
    return F32(max(I32((code << 1) - kOneBits), I32{}) | (I32(code) & INT32_MIN));
  }
  static FEWBITS_INLINE I32 encode(F32 x, I32 noise) {
    const I32 size = magnitude_bits(x);
    const I32 root = min(size, (size >> 1) + kOneBits / 2);  // linear from 0 to 1
    const I32 code = (truncated(F32(root + (16 << 23))) + noise) >> 16;
    return x < 0 ? -code : code;
  }
};

// The codes of one block's roots. Code 255 is the power of two whose bits are `top`, each lower
// code takes 2^shift from those bits, and code 0 is zero. Roots come and go as float32's bits.
struct RootCodes {
  int32_t top, shift;

  static FEWBITS_INLINE RootCodes spanning(int32_t least, int32_t largest) {
    RootCodes codes{(largest + (1 << 23) - 1) & kFloatExponent, kLeastRootShift};
    for (int shift = kLeastRootShift; shift < kMostRootShift; ++shift) {
      codes.shift += codes.top - least > 254 << shift;
    }
    return codes;
  }
  FEWBITS_INLINE I32 decode(I32 code) const {
    return ((code << shift) + (top - (255 << shift))) & (code > 0);
  }
  // Returns the distance of each root's code from 255.
  FEWBITS_INLINE I32 below_top(I32 root, U32 noise) const {
    return min((top - root + I32(noise >> (32 - shift))) >> shift, splat(254));
  }
};

// Divides each mean by the power of two under its root, and multiplies it by 2^exponent.
FEWBITS_INLINE F32 relative(F32 mean, I32 root, int exponent = 0) {
  return mean * F32((U32{} + 2 * kOneBits + exponent * (1 << 23)) - U32(root & kFloatExponent));
}

// Returns the E8M0 code of a power of two that is at least a 64th above the largest magnitude.
FEWBITS_INLINE int32_t scale_above(I32 magnitudes) {
  const int32_t largest = min(greatest_lane(magnitudes), bit_cast<int32_t>(kMeanLimit));
  return max(((largest + (1 << 18)) >> 23) + 1, kLeastMeanScale);
}

template <class Code>
FEWBITS_INLINE void narrow_codes(const I32* wide, int count, Code* __restrict codes) {
  const char* from = reinterpret_cast<const char*>(wide);
  const auto copy = [&](int first, int end) FEWBITS_INLINE_LAMBDA {
    for (int i = first; i < end; ++i) codes[i] = Code(load<int32_t>(from + 4 * i));
  };
  int done = 0;
  for (; done + 64 <= count; done += 64) copy(done, done + 64);
  copy(done, count);
}

// Points to one block of parameters, with their gradients and moments.
template <class Parameters, class Mean>
struct AdamBlock {
  typename Parameters::Code* parameters;
  const typename Parameters::Code* gradients;
  typename Mean::Code *mean, *square;

  // Updates `count` elements, which must be a multiple of kLanes.
  __attribute__((noinline)) void step(const AdamStep& s, int64_t first, int count,
                                      int64_t block) const {
    constexpr bool kIsScaled = Mean::kMaxExponent > 0, kIsWide = sizeof *parameters == 4;
    constexpr int kVectors = kMomentBlock / kLanes, kAhead = 2 * kMomentBlock;
    const AdamBlock pointers = *this;
    const AdamRates r = s.rates;
    const auto first_noise = [&](uint32_t key) FEWBITS_INLINE_LAMBDA {
      return U32(lane_numbers()) * kNoiseStep + mix(uint32_t(s.first_index + first) + key);
    };
    U32 parameter_noise = first_noise(s.parameter_key), mean_noise = first_noise(s.mean_key);
    U32 square_noise = first_noise(0) + s.phase;
    RootCodes root_codes{};
    float mean_unit = 1;
    if constexpr (kIsScaled) {
      const int32_t nibbles = s.mean_scale[block];
      root_codes = {s.square_scale[block] << 23, kLeastRootShift + (nibbles >> 4)};
      mean_unit = power_of_two<float>((nibbles & 15) + kLeastMeanScale - Mean::kMaxExponent - 127);
    }

    F32 means[kVectors], squares[kVectors], roots[kVectors];
    I32 codes[3][kVectors];
    // The square root and the division are in separate loops, as shorter chains overlap better.
    for (int i = 0, col = 0; col < count; ++i, col += kLanes) {
      __builtin_prefetch(pointers.gradients + col + kAhead),
          __builtin_prefetch(pointers.mean + col + kAhead);
      const F32 gradient = Parameters::decode(pointers.gradients + col);
      F32 mean = Mean::decode(pointers.mean + col), square;
      if constexpr (kIsScaled) {
        const I32 root = root_codes.decode(I32(load_bytes(pointers.square + col)));
        mean = mean * mean_unit * F32(root & kFloatExponent), square = F32(root) * F32(root);
      } else {
        square = Mean::decode(pointers.square + col);
      }
      square = square * r.beta2 + gradient * gradient * r.rest2;
      means[i] = mean * r.beta1 + gradient * r.rest1;
      roots[i] = sqrt(square);
      if (!kIsScaled) squares[i] = square;
    }

    const I32 least_root = I32(splat(r.least_root));
    I32 largest_mean = {}, largest_root = least_root;
    U32 under_least = U32(splat(kFloatExponent));
    for (int i = 0, col = 0; col < count; ++i, col += kLanes) {
      __builtin_prefetch(pointers.parameters + col + kAhead),
          __builtin_prefetch(pointers.square + col + kAhead);
      const F32 change = means[i] * r.step_size / (roots[i] * r.root_gain + r.epsilon);
      const F32 updated = Parameters::decode(pointers.parameters + col) * r.decay - change;
      const I32 parameter_code = Parameters::encode(updated, I32(parameter_noise >> 16));
      kIsWide ? store(pointers.parameters + col, parameter_code)
              : store(&codes[2][i], parameter_code);
      parameter_noise += kNoiseStride;
      if constexpr (kIsScaled) {
        // A weight that has had no gradient keeps the code 0, and does not widen its block's range.
        const I32 root = I32(roots[i]), size = magnitude_bits(means[i]);
        const I32 kept = max(root, least_root) & ((root | size) > 0);
        roots[i] = F32(kept);
        largest_root = max(largest_root, kept);
        under_least = min(under_least, U32(kept) - 1);  // Zero wraps around, and is not counted.
        largest_mean = max(largest_mean, I32(relative(F32(size), kept)));
      } else {
        codes[0][i] = Mean::encode(means[i], I32(mean_noise >> 16));
        codes[1][i] = Mean::encode(squares[i], I32(square_noise >> 16));
        mean_noise += kNoiseStride, square_noise += kNoiseStride;
      }
    }
    if constexpr (kIsScaled) {
      const int32_t least = -greatest_lane(~I32(under_least)), scale = scale_above(largest_mean);
      const RootCodes next = RootCodes::spanning(least, greatest_lane(largest_root));
      s.square_scale[block] = next.top >> 23;
      s.mean_scale[block] = (next.shift - kLeastRootShift) << 4 | (scale - kLeastMeanScale);
      const int gain = 127 + Mean::kMaxExponent - scale;
      const F32 limit = splat(kMeanLimit * power_of_two<float>(gain));
      for (int i = 0; i * kLanes < count; ++i) {
        const I32 root = I32(roots[i]), below_top = next.below_top(root, square_noise);
        const F32 mean = relative(means[i], next.top - (below_top << next.shift), gain);
        codes[0][i] = Mean::encode(max(min(mean, limit), -limit), I32(mean_noise >> 16));
        codes[1][i] = (255 - below_top) & (root > 0);
        mean_noise += kNoiseStride, square_noise += kNoiseStride;
      }
    }
    if (!kIsWide) narrow_codes(codes[2], count, pointers.parameters);
    narrow_codes(codes[0], count, pointers.mean), narrow_codes(codes[1], count, pointers.square);
  }

  // Updates any number of elements, through copies that are padded to whole vectors.
  void step_padded(const AdamStep& s, int64_t first, int count, int64_t block) const {
    typename Parameters::Code values[2][kMomentBlock] = {};
    typename Mean::Code moments[2][kMomentBlock] = {};
    const auto copy = [&](auto* to, const auto* from) {
      __builtin_memcpy(to, from, count * sizeof *to);
    };
    copy(values[0], parameters), copy(values[1], gradients);
    copy(moments[0], mean), copy(moments[1], square);
    const AdamBlock padded{values[0], values[1], moments[0], moments[1]};
    padded.step(s, first, int(ceil_div(count, kLanes)) * kLanes, block);
    copy(parameters, values[0]), copy(mean, moments[0]), copy(square, moments[1]);
  }
};

template <class Parameters, class Mean>
void step_blocks(const AdamStep& s, int threads) {
  using Value = typename Parameters::Code;
  using Code = typename Mean::Code;
  const int64_t cols = s.shape.cols, blocks = ceil_div(cols, kMomentBlock);
  threads = threads_for(s.shape.rows * cols, kElementwiseGrain, threads);
  parallel_for(s.shape.rows * blocks, threads, [&](int64_t block, int64_t end, int) {
    for (int64_t row = block / blocks, col = block % blocks * kMomentBlock; block < end; ++block) {
      const int64_t first = row * cols + col;
      const int count = int(min<int64_t>(kMomentBlock, cols - col));
      const AdamBlock<Parameters, Mean> pointers{
          static_cast<Value*>(s.parameters) + first, static_cast<const Value*>(s.gradients) + first,
          static_cast<Code*>(s.mean) + first, static_cast<Code*>(s.square) + first};
      count % kLanes ? pointers.step_padded(s, first, count, block)
                     : pointers.step(s, first, count, block);
      if ((col += kMomentBlock) >= cols) col = 0, ++row;
    }
  });
}

// Tells whether every gradient's magnitude is under kGradientLimit. NaN is not.
inline bool gradients_in_range(const void* gradients, int64_t count, bool is_bfloat16,
                               int threads) {
  const auto check = [&](const auto* values) {
    constexpr int kDropped = 32 - 8 * sizeof *values;
    bool in_range = true;
    for_each_run({1, count}, threads, [&](int64_t, int64_t first, int length) {
      int32_t largest = 0;
      for_each_value(values + first, length, [&](int i) FEWBITS_INLINE_LAMBDA {
        largest = max(largest, values[first + i] & 0x7FFFFFFF >> kDropped);
      });
      if (largest >= bit_cast<int32_t>(kGradientLimit) >> kDropped) clear(in_range);
    });
    return in_range;
  };
  return is_bfloat16 ? check(static_cast<const int16_t*>(gradients))
                     : check(static_cast<const int32_t*>(gradients));
}

inline void adamw(const AdamStep& s, int threads) {
  const auto with = [&](auto parameters) {
    using P = decltype(parameters);
    switch (s.moments) {
      case Moments::float32:
        return step_blocks<P, Float32Codes>(s, threads);
      case Moments::bfloat16:
        return step_blocks<P, Bfloat16Codes>(s, threads);
      case Moments::e4m3:
        return step_blocks<P, E4m3Codes>(s, threads);
      case Moments::int8:
        return step_blocks<P, SquaredCodes>(s, threads);
    }
  };
  s.has_bfloat16_parameters ? with(Bfloat16Codes{}) : with(Float32Codes{});
}

}  // namespace fewbits::FEWBITS_ISA
