// A strip is two panels of a weight: what a thread takes at a time in every linear kernel.
#pragma once

#include "kernels/tiles.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kPanels = 2;
constexpr int kStripRows = kPanels * kLanes;
constexpr int64_t kLinearGrain = 1 << 16;  // multiplications

// How far ahead of its reads a kernel asks for a panel's bytes. Hardware prefetchers stop at the
// end of each page, which costs a pass at memory speed about a fifth of its time.
constexpr int kPrefetchBytes = 1024;

template <int Bytes>
FEWBITS_INLINE void prefetch_ahead(const uint8_t* reading) {
  FEWBITS_UNROLL for (int line = 0; line < Bytes; line += 64) {
    __builtin_prefetch(reading + kPrefetchBytes + line);
  }
}

class Strip {
 public:
  static int64_t count(const Weight& w) { return ceil_div(w.shape.rows, kStripRows); }
  static int64_t scratch_bytes(const Weight& w) { return 2 * w.groups * kPanels * sizeof(F32); }

  // `gain` is a factor of the decoded codes that is cheapest to apply to the scales.
  Strip(const Weight& w, int64_t index, float gain, void* scratch)
      : first_row_(index * kStripRows),
        rows_(int(min<int64_t>(kStripRows, w.shape.rows - first_row_))),
        scales_(static_cast<F32*>(scratch)),
        zeros_(w.zero.data ? scales_ + w.groups * kPanels : nullptr) {
    const Tiling tiling(w.shape.cols, *w.codes.element, Part::codes);
    offset_ = float(tiling.offset);
    for (int p = 0; p < kPanels; ++p) {
      // A last strip with one panel computes it twice.
      const int64_t panel = index * kPanels + min(p, (rows_ - 1) / kLanes);
      codes_[p] = w.codes.data + panel * tiling.panel_bytes;
      expand_scales(w, panel, gain, scales_ + p);
      if (!zeros_) continue;
      const uint8_t* from = w.zero.data + panel * w.groups * kLanes;
      for (int64_t g = 0; g < w.groups; ++g) {
        zeros_[g * kPanels + p] = to_float(I32(load_bytes(from + g * kLanes)));
      }
    }
  }

  const uint8_t* codes(int panel) const { return codes_[panel]; }
  F32 scale(int64_t group, int panel) const { return scales_[group * kPanels + panel]; }
  bool has_zero_points() const { return zeros_; }
  // The stored integer that stands for zero.
  F32 zero(int64_t group, int panel) const {
    return zeros_ ? zeros_[group * kPanels + panel] : splat(offset_);
  }
  // What the zero point adds to a code from which the offset has been taken.
  F32 zero_point_shift(int64_t group, int panel) const {
    return offset_ - zeros_[group * kPanels + panel];
  }

  // Adds the bias and stores one activation row's outputs.
  FEWBITS_INLINE void write(const Linear& job, int64_t row, const F32* sums) const {
    float* out = job.out + row * job.weight->shape.rows + first_row_;
    if (rows_ == kStripRows) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        const F32 bias = job.bias ? load<F32>(job.bias + first_row_ + p * kLanes) : F32{};
        store(out + p * kLanes, sums[p] + bias);
      }
      return;
    }
    float values[kStripRows];
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) store(values + p * kLanes, sums[p]);
    for (int i = 0; i < rows_; ++i) out[i] = values[i] + (job.bias ? job.bias[first_row_ + i] : 0);
  }

 private:
  static void expand_scales(const Weight& w, int64_t panel, float gain, F32* to) {
    const auto expand = [&](int bytes, const auto& read) {
      const int64_t panel_bytes = w.groups * kLanes * bytes;
      const uint8_t* from = w.scale.data + panel * panel_bytes;
      for (int64_t g = 0; g < w.groups; ++g, from += kLanes * bytes) {
        __builtin_prefetch(from + kPanels * panel_bytes, 0, 2);  // the next strip's
        to[g * kPanels] = read(from) * w.outer_scale * gain;
      }
    };
    if (!w.scale.data) {
      *to = splat(gain);
      return;
    }
    const Element& e = *w.scale.element;
    if (e.hardware == Hardware::float16) {
      expand(2, [](const uint8_t* at) { return load_float16(at); });
    } else if (e.hardware == Hardware::bfloat16) {
      expand(2, [](const uint8_t* at) { return load_bfloat16(at); });
    } else if (e.hardware == Hardware::float32) {
      expand(4, [](const uint8_t* at) { return load<F32>(at); });
    } else {
      expand(1, [&](const uint8_t* at) { return gather(e.values, load_bytes(at)); });
    }
  }

  int64_t first_row_;
  int rows_;
  F32 *scales_, *zeros_;
  float offset_;
  const uint8_t* codes_[kPanels];
};

// Whether no chunk lies in two groups.
inline bool whole_chunks(int64_t group, int64_t cols) { return group % kChunk == 0 || group >= cols; }

}  // namespace fewbits::FEWBITS_ISA
