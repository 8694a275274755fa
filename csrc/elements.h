// Builds the descriptions of dtypes. Each function throws if the kernels cannot handle the dtype.
#pragma once

#include <optional>
#include <stdexcept>
#include <vector>

#include "core.h"

namespace fewbits {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Element integer_element(int bits, bool is_signed);
Element float_element(int bits, int exponent_bits, int mantissa_bits, int bias, int padding,
                      bool is_signed, bool has_negative_zero, uint32_t max_code,
                      std::optional<uint32_t> infinity_code, std::optional<uint32_t> nan_code,
                      NativeFloat native, const std::vector<float>& values);
Element codebook_element(int bits, const std::vector<float>& values);
Element trellis_element(int bits, const std::vector<float>& table);
void set_integer_table(Element& e, const std::vector<int8_t>& integers, float step);

}  // namespace fewbits
