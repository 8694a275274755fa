#include "elements.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace fewbits {

static Element element_with_values(Kind kind, int bits, const std::vector<float>& values) {
  require((bits >= 1 && bits <= 8) || (kind != Kind::codebook && bits == 16) ||
              (kind == Kind::floating && bits == 32),
          "no such width of code");
  require(values.size() <= size_t{1} << std::min(bits, 8), "more values than codes");
  Element e{};
  e.kind = kind;
  e.bits = bits;
  std::copy(values.begin(), values.end(), e.values);
  return e;
}

Element integer_element(int bits, bool is_signed) {
  require(bits >= 2, "integers have at least 2 bits");
  Element e = element_with_values(Kind::integer, bits, {});
  e.is_signed = is_signed;
  return e;
}

Element float_element(int bits, int exponent_bits, int mantissa_bits, int bias, int padding,
                      bool is_signed, bool has_negative_zero, uint32_t max_code,
                      std::optional<uint32_t> infinity_code, std::optional<uint32_t> nan_code,
                      NativeFloat native, const std::vector<float>& values) {
  require(exponent_bits >= 1 && exponent_bits <= 8 && mantissa_bits >= 0 && mantissa_bits <= 23 &&
              bias >= 1 && bias <= 127 && padding >= 0 &&
              is_signed + exponent_bits + mantissa_bits + padding <= bits &&
              (is_signed || bits <= 8),
          "the fields do not describe a float that float32 holds");
  constexpr int native_bits[] = {0, 8, 8, 16, 16, 32};
  require(native == NativeFloat::none || native_bits[int(native)] == bits, "wrong width");
  Element e = element_with_values(Kind::floating, bits, values);
  e.is_signed = is_signed;
  e.native = native;
  e.mantissa_bits = mantissa_bits;
  e.bias = bias;
  e.padding = padding;
  e.sign_shift = exponent_bits + mantissa_bits;
  e.max_code = max_code;
  e.nan_code = nan_code.value_or(0);
  e.overflow_code = infinity_code.value_or(nan_code.value_or(max_code));
  e.has_infinity = infinity_code.has_value();
  e.has_nan = nan_code.has_value();
  e.has_zero = is_signed;  // an unsigned float, such as E8M0, has only powers of two
  e.has_negative_zero = has_negative_zero;
  return e;
}

Element codebook_element(int bits, const std::vector<float>& values) {
  require(values.size() >= 2, "a codebook has at least 2 values");
  Element e = element_with_values(Kind::codebook, bits, values);
  e.size = int(values.size());
  std::iota(e.sorted_codes, e.sorted_codes + e.size, 0);
  std::stable_sort(e.sorted_codes, e.sorted_codes + e.size,
                   [&](int a, int b) { return values[a] < values[b]; });
  for (int i = 0; i < e.size; ++i) e.sorted[i] = values[e.sorted_codes[i]];
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (int i = 0; i < 256; ++i) {
    const double exact = i + 1 < e.size ? (double{e.sorted[i]} + e.sorted[i + 1]) / 2 : infinity;
    const float nearest = float(exact);
    e.midpoints[i] = exact;
    e.midpoints_rounded_down[i] = nearest > exact ? std::nextafter(nearest, -infinity) : nearest;
  }
  return e;
}

Element trellis_element(int bits, const std::vector<float>& table) {
  require(bits >= 2 && bits <= 5 && table.size() == size_t{1} << bits, "no such trellis");
  for (const float level : table) {
    require(std::abs(level) <= 63 && level == std::round(level), "levels are integers of 7 bits");
    require(std::count(table.begin(), table.end(), level) == 1, "levels differ from each other");
  }
  Element e = element_with_values(Kind::trellis, bits, table);
  e.step = 1;
  return e;
}

void set_integer_table(Element& e, const std::vector<int8_t>& integers, float step) {
  require(e.bits <= 4 && integers.size() <= 16 && step > 0, "bad integer table");
  std::copy(integers.begin(), integers.end(), e.integers);
  e.step = step;
}

}  // namespace fewbits
