// Which keys a query sees.
#pragma once

#include "kernels/math.h"
#include "steps.h"

namespace fewbits::FEWBITS_ISA {

// Nearly every mask shows a query one run of keys, which the kernels handle in whole vectors.
struct VisibleKeys {
  VisibleKeys() = default;
  VisibleKeys(const Attend& a, const Context& c, int64_t span, const fewbits::Span& s,
              int64_t token) {
    const int64_t length = c.lengths[span];
    first = 0, end = length, mask = nullptr;
    if (a.is_causal && !(c.mask.data && c.mask.is_complete))
      end = length - s.tokens + token + 1, first = max<int64_t>(0, end - a.window);
    if (c.later_keys) end = min(length, end + c.later_keys[s.first_row + token]);
    first = min(end, max(first, a.first_key));
    if (!c.mask.data) return;

    const uint8_t* row = c.mask.data + span * c.mask.span_stride + token * c.mask.token_stride;
    mask_offset = c.mask.width - length;
    const auto find = [&](int value, int64_t from) {
      const void* at = __builtin_memchr(row + (mask_offset + from), value, end - from);
      return at ? static_cast<const uint8_t*>(at) - row - mask_offset : end;
    };
    first = find(1, min(end, max(first, -mask_offset)));
    const int64_t gap = first < end ? find(0, first) : end;
    if (gap < end && find(1, gap) < end) {
      mask = row;
    } else {
      end = gap;
    }
  }

  // This is only for keys from `first` up to `end`.
  FEWBITS_INLINE bool is_in_gap(int64_t key) const { return mask && !mask[mask_offset + key]; }

  int64_t first, end;
  const uint8_t* mask;  // null if every key between the two is visible
  int64_t mask_offset;
};

}  // namespace fewbits::FEWBITS_ISA
