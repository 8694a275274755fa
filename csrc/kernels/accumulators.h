// Matrix products that reproduce another accumulator bit for bit. Each vector lane is one output,
// held as a double.
#pragma once

#include "kernels/codec.h"
#include "runtime.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kDoubleLanes = kLanes / 2;
using F64 = double __attribute__((vector_size(kLanes * 4)));
using I64 = int64_t __attribute__((vector_size(kLanes * 4)));

// A sum is one long dependency chain, so it takes several side by side to keep the processor busy.
constexpr int kSumVectors = 8, kSumOutputs = kSumVectors * kDoubleLanes;
constexpr int kSumCols = 64;  // a multiple of every tensor core's block
constexpr int kSumRows = 64;  // the rows that share one transposition of the weights
constexpr int64_t kSignBit = INT64_MIN, kExponentBits = int64_t{0x7FF} << 52;

FEWBITS_INLINE F64 broadcast(double value) { return value - F64{}; }
FEWBITS_INLINE F64 magnitude(F64 x) { return F64(I64(x) & ~kSignBit); }
FEWBITS_INLINE F64 binade(F64 x) { return F64(I64(x) & kExponentBits); }
FEWBITS_INLINE F64 with_sign_of(F64 sign, F64 x) { return F64(I64(x) | (I64(sign) & kSignBit)); }
FEWBITS_INLINE I64 is_finite(F64 x) { return magnitude(x) < __builtin_inf(); }

// Rounds toward zero. The magnitude must be under 2^31.
FEWBITS_INLINE F64 truncate(F64 x) {
  using Integers = int32_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(__builtin_convertvector(x, Integers), F64);
}

// A rounded result and its rounding error.
struct Exact {
  F64 value, error;
};

FEWBITS_INLINE Exact exact_sum(F64 a, F64 b) {
  const F64 sum = a + b, b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

FEWBITS_INLINE Exact exact_product(F64 a, F64 b) {
  const auto top_half = [](F64 x) { return x * 0x1.0000002p27 - (x * 0x1.0000002p27 - x); };
  const F64 product = a * b, a1 = top_half(a), a2 = a - a1, b1 = top_half(b), b2 = b - b1;
  return {product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2};
}

// Rounds to odd: an inexact value becomes its neighbour with an odd last bit. Rounding that to
// fewer bits then gives the same result as rounding the exact value.
FEWBITS_INLINE F64 round_to_odd(Exact x) {
  const I64 is_inexact = magnitude(x.error) > 0;
  const I64 is_too_large = F64(I64(x.error) ^ (I64(x.value) & kSignBit)) < 0;
  return F64((I64(x.value) + is_too_large) | (is_inexact & 1));
}

// The weights' columns of one slice, as [column][vector].
using SumSlice = F64[kSumCols][kSumVectors];

// Stochastic rounding takes the seed plus so many of these after so many products.
constexpr uint64_t kSeedStep = 0x1E3779B97F4A7C15;

// Where some sums are: the first one's index in the result, and the products that each has taken.
struct SumPlace {
  int64_t index, terms;
};

enum class SumRounding { none, nearest_even, any };  // Only a float64 accumulator has none.

// Rounds the sum after every product. `Wide` says that a product may not fit a double.
template <bool Wide, SumRounding Kind>
struct RoundedSums {
  static constexpr bool Rounds = Kind != SumRounding::none;

  FEWBITS_INLINE F64 round(F64 x, SumPlace place) const {
    // The last bit of `magic` is one step of the accumulator, so adding it rounds to that step.
    const F64 size = magnitude(x), top = binade(min(size, broadcast(0x1p200)));
    const F64 magic = max(top * (type.eps * 0x1p52), broadcast(type.least_step * 0x1p52));
    F64 nearest = (size + magic) - magic;
    if constexpr (Kind == SumRounding::any) nearest = in_mode(x, nearest, magic, place);
    const F64 rounded = with_sign_of(x, nearest);
    if (type.rule.saturate) return max(broadcast(type.min), min(broadcast(type.max), rounded));
    return magnitude(rounded) > type.max ? with_sign_of(x, broadcast(__builtin_inf())) : rounded;
  }

  // Turns the nearest magnitude into the one that the accumulator's own mode gives.
  F64 in_mode(F64 x, F64 nearest, F64 magic, SumPlace place) const {
    const F64 size = magnitude(x), step = magic * 0x1p-52;
    const F64 below = nearest > size ? nearest - step : nearest, fraction = (size - below) / step;
    const Rounding mode = type.rule.mode;
    I64 inward = I64{}, away = fraction > 0;
    if (mode == Rounding::nearest_even) {
      away = nearest > size;
    } else if (mode == Rounding::nearest_away) {
      away = fraction >= 0.5;
    } else if (mode == Rounding::stochastic) {
      const uint64_t seed = (type.rule.seed + place.terms * kSeedStep) & INT64_MAX;
      for (int i = 0; i < kDoubleLanes; ++i)
        away[i] = -(fraction[i] > noise(seed, place.index + i));
    } else if (mode == Rounding::to_odd) {
      inward = ~I64{}, away &= (I64(below + magic) & 1) == 0;
    } else {
      inward = mode == Rounding::up ? x < 0 : mode == Rounding::down ? x > 0 : ~I64{};
      away &= ~inward;
    }
    F64 result = away ? below + step : below;
    // An integer's least value is beyond its greatest, and saturation then limits both.
    if (type.eps > 0) result = inward & is_finite(x) ? min(broadcast(type.max), result) : result;
    return type.flushes ? (result * type.eps < type.least_step ? F64{} : result) : result;
  }

  static FEWBITS_INLINE Exact multiply_add(F64 a, F64 b, F64 sum) {
    if constexpr (!Wide) return exact_sum(sum, a * b);
    const Exact product = exact_product(a, b), head = exact_sum(sum, product.value);
    const F64 tail = round_to_odd(exact_sum(head.error, product.error));
    return exact_sum(head.value, is_finite(tail) ? tail : F64{});
  }
  F64 start(F64 bias, int64_t index) const { return Rounds ? round(bias, {index, 0}) : bias; }
  void prepare(const SumSlice&, int) {}
  void add(const double* x, const SumSlice& w, int cols, F64* __restrict sums,
           SumPlace place) const {
    const RoundedSums local = *this;  // a copy, which stores to the sums cannot alias
    for (int col = 0; col < cols; ++col) {
      // Each stage runs on all vectors before the next stage starts, because the processor looks
      // too few instructions ahead to overlap whole chains.
      Exact exact[kSumVectors];
      const auto stage = [](const auto& body) FEWBITS_INLINE_LAMBDA {
        FEWBITS_UNROLL for (int v = 0; v < kSumVectors; ++v) body(v);
      };
      stage([&](int v) { exact[v] = multiply_add(broadcast(x[col]), w[col][v], sums[v]); });
      asm volatile("" ::"r"(exact), "r"(sums) : "memory");
      stage([&](int v) { sums[v] = Rounds ? round_to_odd(exact[v]) : exact[v].value; });
      asm volatile("" ::"r"(sums) : "memory");
      if constexpr (Rounds) {
        stage([&](int v) {
          sums[v] = local.round(sums[v], {place.index + v * kDoubleLanes, place.terms + col + 1});
        });
      }
    }
  }
  SumType type;
};

// Aligns each block of products to its largest exponent and truncates them, as a tensor core does.
struct TensorCoreSums {
  // Returns the power of two that x's exponent field stands for, or 0 if x is 0.
  static FEWBITS_INLINE F64 exponent(F64 x, double least_normal) {
    return x != 0 ? max(binade(x), broadcast(least_normal)) : F64{};
  }
  F64 start(F64 bias, int64_t) const { return bias; }
  void prepare(const SumSlice& w, int cols) {
    for (int col = 0; col < cols; ++col) {
      for (int v = 0; v < kSumVectors; ++v)
        exponents[col][v] = exponent(w[col][v], core.w_least_normal);
    }
  }
  void add(const double* x, const SumSlice& w, int cols, F64* __restrict sums, SumPlace) const {
    const double units = double(int64_t{1} << core.alignment_bits);
    const double last_bit = 1.0 / double(int64_t{1} << core.result_bits);
    for (int first = 0; first < cols; first += core.block) {
      const int end = min(cols, first + core.block);
      F64 top[kSumVectors], gain[kSumVectors], total[kSumVectors];
      FEWBITS_UNROLL for (int v = 0; v < kSumVectors; ++v) {
        top[v] = max(exponent(sums[v], 0x1p-126), broadcast(core.least_binade));
      }
      bool all_finite = true;
      for (int col = first; col < end; ++col) {
        const F64 own = exponent(broadcast(x[col]), core.x_least_normal);
        FEWBITS_UNROLL for (int v = 0; v < kSumVectors; ++v) {
          const F64 next = own * exponents[col][v];
          top[v] = F64(max(I64(magnitude(next)), I64(top[v])));  // as integers, NaN is largest
        }
      }
      FEWBITS_UNROLL for (int v = 0; v < kSumVectors; ++v) {
        for (int i = 0; i < kDoubleLanes; ++i) all_finite &= top[v][i] < __builtin_inf();
        gain[v] = units / top[v];
        total[v] = truncate(sums[v] * gain[v]);
      }
      for (int col = first; col < end; ++col) {
        FEWBITS_UNROLL for (int v = 0; v < kSumVectors; ++v) {
          total[v] += truncate(x[col] * w[col][v] * gain[v]);
        }
      }
      for (int v = 0; v < kSumVectors; ++v) {
        const F64 exact = total[v] * (top[v] * (1 / units));
        const F64 step = max(binade(exact), broadcast(0x1p-126)) * last_bit;
        F64 result = truncate(exact / step) * step;
        result = magnitude(result) >= 0x1p128 ? result * __builtin_inf() : result;
        if (!all_finite) {
          F64 plain = sums[v];
          for (int col = first; col < end; ++col) plain += x[col] * w[col][v];
          result = is_finite(plain) ? result : plain;
        }
        sums[v] = result;
      }
    }
  }
  TensorCore core;
  SumSlice exponents;
};

// A tile of up to kSumRows rows by kSumOutputs outputs. `row` and `output` index the whole batch.
struct SumTile {
  int64_t row, output, column;  // `column` is the first output's index in its own matrix
  int rows, outputs;
};

template <class Sums>
void sum_tile(const Product& job, const SumTile& tile, Sums& method) {
  const int64_t spans = job.x_scale ? ceil_div(job.cols, job.span) : 1;
  const int64_t span = job.x_scale ? job.span : job.cols;
  F64 bias[kSumVectors] = {}, sums[kSumRows][kSumVectors];
  float totals[kSumRows][kSumOutputs] = {};
  SumSlice slice = {};
  const auto lane = [](auto& vectors, int i) {
    return vectors[i / kDoubleLanes][i % kDoubleLanes];
  };
  const auto first_of = [&](int r) { return (tile.row + r) * job.outputs + tile.column; };
  if (job.bias) __builtin_memcpy(bias, job.bias + tile.column, tile.outputs * sizeof(double));

  for (int64_t index = 0; index < spans; ++index) {
    for (int v = 0; v < kSumVectors; ++v) {
      for (int r = 0; r < tile.rows; ++r) {
        sums[r][v] = job.x_scale ? F64{} : method.start(bias[v], first_of(r) + v * kDoubleLanes);
      }
    }
    const int64_t end = min(job.cols, (index + 1) * span);
    for (int64_t first = index * span; first < end; first += kSumCols) {
      const int cols = int(min<int64_t>(kSumCols, end - first));
      for (int i = 0; i < tile.outputs; ++i) {
        const double* w = job.w + (tile.output + i) * job.cols + first;
        for (int col = 0; col < cols; ++col)
          slice[col][i / kDoubleLanes][i % kDoubleLanes] = w[col];
      }
      method.prepare(slice, cols);
      for (int r = 0; r < tile.rows; ++r) {
        method.add(job.x + (tile.row + r) * job.cols + first, slice, cols, sums[r],
                   {first_of(r), first});
      }
    }
    for (int i = 0; job.x_scale && i < tile.outputs; ++i) {
      const float w_scale = job.w_scale[(tile.output + i) * spans + index];
      for (int r = 0; r < tile.rows; ++r) {
        totals[r][i] +=
            float(lane(sums[r], i)) * job.x_scale[(tile.row + r) * spans + index] * w_scale;
      }
    }
  }
  for (int r = 0; r < tile.rows; ++r) {
    double* out = job.out + first_of(r);
    for (int i = 0; i < tile.outputs; ++i) {
      out[i] = job.x_scale ? totals[r][i] + float(lane(bias, i)) : lane(sums[r], i);
    }
  }
}

template <class Sums>
void sum_all(const Product& job, const Sums& method, int threads) {
  const int64_t down = ceil_div(job.rows, kSumRows), across = ceil_div(job.outputs, kSumOutputs);
  threads = threads_for(job.batch * job.rows * job.outputs * job.cols, 1 << 12, threads);
  parallel_for(job.batch * down * across, threads, [&](int64_t begin, int64_t end, int) {
    Sums own = method;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t matrix = index / (down * across);
      const int64_t row = index / across % down * kSumRows, column = index % across * kSumOutputs;
      const SumTile tile{matrix * job.rows + row, matrix * job.outputs + column, column,
                         int(min<int64_t>(kSumRows, job.rows - row)),
                         int(min<int64_t>(kSumOutputs, job.outputs - column))};
      sum_tile(job, tile, own);
    }
  });
}

inline void rounded_sums(const Product& job, SumType type, int threads) {
  const bool is_usual = type.rule.mode == Rounding::nearest_even && !type.flushes;
  const int rounding = type.is_float64 ? 0 : is_usual ? 1 : 2;
  with_constant<0, 5>(2 * rounding + type.has_wide_operands, [&](auto kind) {
    sum_all(job, RoundedSums<kind.value % 2, SumRounding(kind.value / 2)>{type}, threads);
  });
}

inline void tensor_core_sums(const Product& job, TensorCore core, int threads) {
  sum_all(job, TensorCoreSums{core, {}}, threads);
}

}  // namespace fewbits::FEWBITS_ISA
