// A KV cache's format and pages, as Python holds them between calls.
#pragma once

#include "bindings/boundary.h"
#include "steps.h"

namespace fewbits::bindings {

using Bytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;

// Checks a KV cache format, and owns the element types that it points to.
class OwnedFormat {
 public:
  OwnedFormat(const Element& element, std::optional<Element> scale, int dims, int group,
              int rotation, const std::vector<float>& divisors)
      : element_(element), scale_(scale) {
    require(dims > 0 && dims <= kLongestHead && group > 0 && ceil_div(dims, group) <= 512,
            "a head has too many dimensions or groups");
    require(
        rotation == 0 || ((rotation & (rotation - 1)) == 0 && rotation > 0 && dims % rotation == 0),
        "bad rotation");
    require(!divisors.empty() && divisors.size() <= 8, "there are 1 to 8 divisors");
    require(!scale || (scale->kind == Kind::floating && scale->bits >= 16),
            "scales are wide floats");
    group = std::min(group, dims);
    format = {&element_, scale_ ? &*scale_ : nullptr, dims,
              group,     int(ceil_div(dims, group)),  rotation,
              {},        int(divisors.size())};
    std::copy(divisors.begin(), divisors.end(), format.divisors);
  }
  OwnedFormat(const OwnedFormat&) = delete;

  void require_rows(int64_t rows, const Bytes& codes, const Bytes& scales) const {
    const int64_t scale_bytes = scale_ ? format.groups * scale_->bits / 8 : 0;
    require(int64_t(codes.size()) == rows * packed_shape({1, format.dims}, element_).cols &&
                int64_t(scales.size()) == rows * scale_bytes,
            "the cache's bytes do not match its format");
  }

  CacheFormat format;

 private:
  Element element_;
  std::optional<Element> scale_;
};

// Keeps a page's codes and scales alive. Both have the shape [parts, slots, heads, tokens, bytes],
// where the parts are the keys and any values.
struct OwnedPage {
  OwnedPage(const OwnedFormat& format, Bytes codes, Bytes scales) : codes(codes), scales(scales) {
    require(
        codes.ndim() == 5 && codes.size() > 0 && codes.shape(0) <= 2 && codes.shape(3) < INT32_MAX,
        "a page has five axes");
    page = {format.format,           codes.data(),
            scales.data(),           int64_t(codes.shape(1)),
            int64_t(codes.shape(2)), int64_t(codes.shape(3)),
            codes.shape(0) == 2};
    format.require_rows(codes.shape(0) * page.slots * page.heads * page.tokens, codes, scales);
  }
  Bytes codes, scales;
  Page page;
};

}  // namespace fewbits::bindings
