// A strip is kStripRows rows of a tiled weight. It is the unit of work of every linear kernel.
#pragma once

#include "kernels/math.h"
#include "kernels/super_blocks.h"

namespace fewbits::FEWBITS_ISA {

// The fewest multiplications that are worth waking another thread for.
constexpr int64_t kLinearGrain = 1 << 16;

// Prefetches this quad's share of the cache lines that lie some chunks ahead. A kernel that does
// little with each line is faster without, since the processor then runs far enough ahead itself.
template <int ChunkBytes, bool Prefetch = true, bool Far = Prefetch>
FEWBITS_INLINE void begin_quad(const uint8_t* chunk, int quad) {
  constexpr int lines = (ChunkBytes + 63) / 64;
  FEWBITS_UNROLL for (int line = quad * lines / kQuads; line < (quad + 1) * lines / kQuads;
                      ++line) {
    if (Prefetch) __builtin_prefetch(chunk + kPrefetchBytes + 64 * line);
    if (Far && kFarPrefetchBytes) __builtin_prefetch(chunk + kFarPrefetchBytes + 64 * line, 0, 2);
    asm volatile("" ::: "memory");  // keeps the loads in order, which hardware prefetching needs
  }
}

// Only the first tile of activation rows reads a strip from memory, which would then idle during
// the others. So each tile fetches its share of the bytes that come next into the L2 cache.
struct SharedPrefetch {
  FEWBITS_INLINE void next() { __builtin_prefetch(at, 0, 2), at += step; }
  const uint8_t* at;
  int64_t step;
};

// The products of some prepared rows of activations with one weight.
struct Linear {
  int64_t rows;
  const Weight* weight;
  const float* bias;
  float* out;
  int64_t out_stride;
  Epilogue epilogue;
};

class Strip {
 public:
  static bool has_group_offsets(const Weight& w) {
    return w.super_offset.data || (w.zero.data && w.zero.element->kind == Kind::floating);
  }
  static int64_t count(const Weight& w) { return ceil_div(w.shape.rows, kStripRows); }

  Strip() = default;
  __attribute__((noinline)) Strip(const Weight& w, int64_t index)
      : codes_(w.codes.data), scales_(w.scale.data), zeros_(w.zero.data) {
    const Tiling tiling(w.shape.cols, *w.codes.element, Part::codes);
    offset_ = float(tiling.offset);
    code_bytes_ = tiling.strip_bytes;
    if (zeros_) zero_bytes_ = w.groups * kStripRows * max(w.zero.element->bits, 8) / 8;
    has_group_offsets_ = has_group_offsets(w);
    has_integer_scales_ = w.super_scale.data;
    if (scales_) {
      scale_type_ = w.scale.element->native;
      is_exponent_ = !w.scale.element->has_zero;
      scale_table_ = w.scale.element->values;
      scale_bytes_ = w.groups * kStripRows * w.scale.element->bits / 8;
    }
    advance(index);
  }

  FEWBITS_INLINE void advance(int64_t strips) {
    first_row_ += strips * kStripRows;
    codes_ += strips * code_bytes_;
    scales_ += strips * scale_bytes_;
    zeros_ += strips * zero_bytes_;
  }

  const uint8_t* codes() const { return codes_; }
  void read_codes_from(const uint8_t* copy) { codes_ = copy; }
  // Takes scales[group][panel], which have no shifts. The strip must not advance afterwards.
  void read_scales_from(const F32* scales) {
    scales_ = reinterpret_cast<const uint8_t*>(scales), zeros_ = nullptr;
    scale_type_ = NativeFloat::float32;
  }

  // Integer scales and offsets cannot be read until `multiply_out_scales` has been called.
  bool has_integer_scales() const { return has_integer_scales_; }

  // Makes the groups of `count` octets from `first` on readable, through kOctetVectors of `buffer`
  // for each. The strip must not advance afterwards.
  FEWBITS_INLINE void multiply_out_scales(const Weight& w, int64_t first, int64_t count,
                                          F32* buffer) {
    multiply_out(w, first_row_ / kStripRows, first, count, buffer);
    constexpr int64_t octet_bytes = kOctet * kStripRows * sizeof(float);
    scales_ = reinterpret_cast<const uint8_t*>(buffer) - first * octet_bytes;
    if (has_group_offsets_) zeros_ = scales_ + count * octet_bytes;
    scale_type_ = NativeFloat::float32;
    has_integer_scales_ = false;
  }

  // Returns a group's scales, without the outer scale. The branches go the same way for a whole
  // call, so they cost little.
  FEWBITS_INLINE F32 scale(int64_t group, int panel) const {
    const int64_t at = group * kStripRows + panel * kLanes;
    if (__builtin_expect(scale_type_ == NativeFloat::float16, 1)) {
      if (panel == 0)
        __builtin_prefetch(scales_ + 2 * at + max(kPrefetchBytes, kFarPrefetchBytes) / 4);
      return load_float16(scales_ + 2 * at);
    }
    if (!scales_) return splat(1.f);
    if (scale_type_ == NativeFloat::float32) return load<F32>(scales_ + 4 * at);
    if (scale_type_ == NativeFloat::bfloat16) return load_bfloat16(scales_ + 2 * at);
    if (scale_type_ == NativeFloat::e4m3) {
      F32 two[kPanels];
      load_e4m3(scales_ + group * kStripRows, two);
      return (panel == 0 ? two[0] : two[1]) * 256.f;
    }
    if (is_exponent_) return F32(max(load_bytes(scales_ + at) << 23, U32(splat(1 << 22))));
    return gather(scale_table_, load_bytes(scales_ + at));
  }

  // Returns the stored integer that stands for zero.
  FEWBITS_INLINE F32 zero(int64_t group, int panel) const {
    if (!zeros_ || has_group_offsets_) return splat(offset_);
    return to_float(I32(load_bytes(zeros_ + group * kStripRows + panel * kLanes)));
  }

  bool has_group_offsets() const { return has_group_offsets_; }
  // Returns a group's offsets, which are stored in the same type as the scales.
  FEWBITS_INLINE F32 group_offset(int64_t group, int panel) const {
    const int64_t at = group * kStripRows + panel * kLanes;
    if (scale_type_ == NativeFloat::float16) return load_float16(zeros_ + 2 * at);
    return load<F32>(zeros_ + 4 * at);
  }

  // Zero points and group offsets both add a shift to code * scale.
  bool has_shifts() const { return zeros_; }
  FEWBITS_INLINE F32 shift(int64_t group, int panel, F32 scale) const {
    return has_group_offsets_ ? group_offset(group, panel) : scale * (offset_ - zero(group, panel));
  }

  // Fetches a row's outputs, which lie far from those of the row before, while they are computed.
  FEWBITS_INLINE void prefetch_outputs(const Linear& job, int64_t row) const {
    const float* out = job.out + row * job.out_stride + first_row_;
    FEWBITS_UNROLL for (int i = 0; i < kStripRows; i += 16) __builtin_prefetch(out + i, 1);
  }

  // Writes the outputs of one activation row: sums * gain + bias.
  FEWBITS_INLINE void write(const Linear& job, int64_t row, const F32* sums, float gain) const {
    write_outputs(job, row, first_row_, sums, gain);
  }

 private:
  // Inlined, this would be most of each kernel's code, and of the time to compile it.
  __attribute__((noinline)) static void write_outputs(const Linear& job, int64_t row,
                                                      int64_t first_row, const F32* sums,
                                                      float gain) {
    const int64_t rows = job.weight->shape.rows - first_row;
    float* out = job.out + row * job.out_stride + first_row;
    const float* bias = job.bias ? job.bias + first_row : nullptr;
    if (rows >= kStripRows) return write_whole(job.epilogue, sums, gain, bias, out);
    float padded_bias[kStripRows] = {}, padded_out[kStripRows] = {};
    if (bias) __builtin_memcpy(padded_bias, bias, rows * sizeof(float));
    if (job.epilogue.kind != Epilogue::Kind::store)
      __builtin_memcpy(padded_out, out, rows * sizeof(float));
    write_whole(job.epilogue, sums, gain, padded_bias, padded_out);
    __builtin_memcpy(out, padded_out, rows * sizeof(float));
  }

  __attribute__((noinline)) static void write_whole(const Epilogue& e, const F32* sums, float gain,
                                                    const float* bias, float* out) {
    with_activation(e.activation, [&](const auto& f) FEWBITS_INLINE_LAMBDA {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p, out += kLanes) {
        const F32 y = sums[p] * gain + (bias ? load<F32>(bias + p * kLanes) : F32{});
        if (e.kind == Epilogue::Kind::add) {
          store(out, y * e.scale + load<F32>(out));
        } else {
          store(out, e.kind == Epilogue::Kind::gate ? y * f(load<F32>(out)) : f(y));
        }
      }
    });
  }

  const uint8_t *codes_, *scales_, *zeros_;
  int64_t first_row_ = 0, code_bytes_, scale_bytes_ = 0, zero_bytes_ = 0;
  float offset_;
  NativeFloat scale_type_ = NativeFloat::none;
  bool is_exponent_ = false, has_group_offsets_, has_integer_scales_;
  const float* scale_table_ = nullptr;
};

// Strips that are read side by side, `stride` strips apart. If their scales are integers, one octet
// is multiplied out at a time, so that the work overlaps the reading of memory.
template <int Streams>
class StripSet {
 public:
  FEWBITS_INLINE StripSet(Strip strip, int64_t stride) {
    FEWBITS_UNROLL for (int s = 0; s < Streams; ++s, strip.advance(stride)) strips_[s] = strip;
  }
  FEWBITS_INLINE const Strip& operator[](int stream) const { return strips_[stream]; }

  FEWBITS_INLINE void multiply_out_scales(const Weight& w, int64_t octet,
                                          F32 (&buffers)[Streams][kOctetVectors]) {
    FEWBITS_UNROLL for (int s = 0; s < Streams; ++s) {
      strips_[s].multiply_out_scales(w, octet, 1, buffers[s]);
    }
  }

 private:
  Strip strips_[Streams];
};

// Calls body(strip, stride, Constant<streams>) to multiply that many strips, `stride` apart, side
// by side. With one activation row the kernel is memory-bound, and this order lets each stream of
// reads run on into the next strip.
template <class Body>
void for_each_strip_set(const Weight& w, int64_t begin, int64_t end, const Body& body) {
  const int64_t stride = (end - begin) / kStreams;
  Strip strip(w, begin);
  for (int64_t i = 0; i < stride; ++i, strip.advance(1)) body(strip, stride, Constant<kStreams>{});
  for (int64_t i = begin + stride * kStreams; i < end; ++i) body(Strip(w, i), 0, Constant<1>{});
}

// Tells whether every chunk lies within one group.
inline bool whole_chunks(int64_t group, int64_t cols) {
  return group % kChunk == 0 || group >= cols;
}

}  // namespace fewbits::FEWBITS_ISA
