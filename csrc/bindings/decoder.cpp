// Bindings that build the fused forward pass of a decoder as a list of steps, and run it.
#include <list>

#include "bindings/tiled_weight.h"
#include "decoder.h"

namespace fewbits::bindings {
namespace {

using Floats = Vector<const float>;
using Bytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;

// Checks a KV cache format, and owns the element types that it points to.
class OwnedFormat {
 public:
  OwnedFormat(const Element& element, std::optional<Element> scale, int dims, int group,
              int rotation, const std::vector<float>& divisors)
      : element_(element), scale_(scale) {
    require(dims > 0 && dims <= 512 && group > 0, "a head has 1 to 512 dimensions");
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

void write_cache(const Kernels& k, const OwnedFormat& f, Matrix<const float> x, Bytes codes,
                 Bytes scales, int threads) {
  require(shape_of(x).cols == f.format.dims, "the rows do not match the head");
  f.require_rows(shape_of(x).rows, codes, scales);
  k.write_cache(f.format, x.data(), shape_of(x).rows, codes.data(), scales.data(), threads);
}

// Keeps a KV cache's arrays alive. Each layer has codes and scales, both of shape [2, sequences,
// heads, capacity, bytes].
struct OwnedCache {
  OwnedCache(const OwnedFormat& format, std::vector<std::pair<Bytes, Bytes>> arrays)
      : format(format.format), arrays(arrays) {
    require(!arrays.empty() && arrays[0].first.ndim() == 5, "a cache has layers of five axes");
    sequences = arrays[0].first.shape(1), heads = arrays[0].first.shape(2);
    for (auto& [codes, scales] : arrays) {
      require(codes.ndim() == 5, "a cache has layers of five axes");
      format.require_rows(2 * sequences * heads * codes.shape(3), codes, scales);
      layers.push_back({codes.data(), scales.data(), int64_t(codes.shape(3))});
    }
  }
  CacheFormat format;
  std::vector<std::pair<Bytes, Bytes>> arrays;
  std::vector<CacheLayer> layers;
  int64_t sequences, heads;
};

// Checks each step as it is added, and keeps its norm weights and biases alive.
class OwnedProgram {
 public:
  using OptionalNorm = std::optional<std::pair<Floats, float>>;
  using Target = std::tuple<const TiledWeight*, std::optional<Floats>, int64_t, Epilogue>;

  OwnedProgram(const Kernels& k, const std::vector<int64_t>& widths) : kernels_(k) {
    require(!widths.empty() && widths.size() <= kMaxBuffers, "too many buffers");
    for (const int64_t width : widths) require(width > 0, "a buffer is not empty");
    std::copy(widths.begin(), widths.end(), program_.widths);
  }

  // Adds a step of linear layers that share an input. A `group` of 0 selects float compute. The
  // caller keeps the weights alive.
  void project(int input, int output, OptionalNorm norm, const std::vector<Target>& targets,
               int64_t group, bool float16_scales) {
    require(input != output && !targets.empty() && targets.size() <= 3, "bad projection");
    const TiledWeight& first = *std::get<0>(targets[0]);
    Projection p = group > 0 ? first.integer_projection(group, float16_scales) : Projection{};
    p.norm = keep(norm, width(input));
    p.count = 0;
    for (const auto& [tiled, bias, column, epilogue] : targets) {
      const Weight& w = tiled->weight();
      require(tiled->is_like(first, kernels_), "the weights of one projection are stored alike");
      require(w.shape.cols == width(input) && column >= 0 && column + w.shape.rows <= width(output),
              "a weight does not match its buffers");
      require(epilogue != Epilogue::gate || w.shape.rows == first.weight().shape.rows,
              "a gate matches what it gates");
      p.outputs[p.count++] = {&w, bias ? keep(*bias, w.shape.rows) : nullptr, column, epilogue};
    }
    steps_.push_back({Step::Kind::project, input, output, p, {}});
  }

  void attend(int input, int output, int layer, int heads, int kv_heads, int dims, float scale,
              OptionalNorm query_norm, OptionalNorm key_norm, bool is_rotary, int64_t window) {
    require(layer >= 0 && kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && dims > 0 &&
                dims % 16 == 0 && window > 0,
            "bad attention");
    require(width(input) == int64_t{heads + 2 * kv_heads} * dims &&
                width(output) == int64_t{heads} * dims,
            "the heads do not match their buffers");
    const Attention a{
        layer,     heads, kv_heads, dims, scale, keep(query_norm, dims), keep(key_norm, dims),
        is_rotary, window};
    steps_.push_back({Step::Kind::attend, input, output, {}, a});
  }

  void normalize(int buffer, const std::pair<Floats, float>& norm) {
    steps_.push_back({Step::Kind::normalize, buffer, buffer, {}, {}});
    steps_.back().projection.norm = keep(norm, width(buffer));
  }

  void run(Array<float, 3> hidden, const OwnedCache& cache, int64_t past,
           Matrix<const int64_t> positions, std::optional<Matrix<const uint8_t>> mask,
           Floats frequencies, float rotary_scale, int threads) const {
    const int64_t sequences = hidden.shape(0), tokens = hidden.shape(1);
    const CacheFormat& f = cache.format;
    require(int64_t(hidden.shape(2)) == width(0) && sequences > 0 && tokens > 0,
            "the hidden states do not match the model");
    require(sequences == cache.sequences, "the cache holds another number of sequences");
    require(past >= 0 && past < INT32_MAX - tokens, "bad length");
    require(int64_t(frequencies.size()) * 2 == f.dims && f.group % 16 == 0,
            "the frequencies or groups do not match the heads");
    require_shape(positions, {sequences, tokens}, "the positions do not match the tokens");
    if (mask)
      require_shape(*mask, {sequences, past + tokens}, "the mask does not match the tokens");
    for (const Step& step : steps_) {
      if (step.kind != Step::Kind::attend) continue;
      const Attention& a = step.attention;
      require(size_t(a.layer) < cache.layers.size() && a.kv_heads == cache.heads &&
                  a.dims == f.dims && past + tokens <= cache.layers[a.layer].capacity,
              "the cache does not match the model");
    }
    Program program = program_;
    program.steps = steps_.data(), program.count = int(steps_.size());
    kernels_.run_program(
        program,
        {sequences, tokens, past, hidden.data(), positions.data(), mask ? mask->data() : nullptr,
         frequencies.data(), f.dims / 2, rotary_scale, f, cache.layers.data()},
        threads);
  }

 private:
  int64_t width(int buffer) const {
    require(buffer >= 0 && buffer < kMaxBuffers && program_.widths[buffer] > 0, "no such buffer");
    return program_.widths[buffer];
  }
  // Checks the size of an array, keeps it alive, and returns its data.
  const float* keep(const Floats& values, int64_t size) {
    require(int64_t(values.size()) == size, "a norm or a bias has the wrong size");
    return kept_.emplace_back(values).data();
  }
  Norm keep(const OptionalNorm& norm, int64_t size) {
    return norm ? Norm{keep(norm->first, size), norm->second} : Norm{};
  }

  const Kernels& kernels_;
  Program program_{};
  std::vector<Step> steps_;
  std::list<Floats> kept_;
};

}  // namespace

void define_decoder(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("gate", Epilogue::gate);
  nb::class_<OwnedFormat>(m, "CacheFormat")
      .def(nb::init<const Element&, std::optional<Element>, int, int, int,
                    const std::vector<float>&>(),
           "element"_a, "scale"_a.none(), "dims"_a, "group"_a, "rotation"_a, "divisors"_a);
  kernels.def("write_cache", write_cache, "format"_a, array_arg("x"), array_arg("codes"),
              array_arg("scales"), "threads"_a, no_gil);
  nb::class_<OwnedCache>(m, "Cache")
      .def(nb::init<const OwnedFormat&, std::vector<std::pair<Bytes, Bytes>>>(), "format"_a,
           array_arg("arrays"), nb::keep_alive<1, 2>());
  nb::class_<OwnedProgram>(m, "Program")
      .def(nb::init<const Kernels&, const std::vector<int64_t>&>(), "kernels"_a, "widths"_a)
      .def("project", &OwnedProgram::project, "input"_a, "output"_a, "norm"_a.none(), "targets"_a,
           "group"_a, "float16_scales"_a)
      .def("attend", &OwnedProgram::attend, "input"_a, "output"_a, "layer"_a, "heads"_a,
           "kv_heads"_a, "dims"_a, "scale"_a, "query_norm"_a.none(), "key_norm"_a.none(),
           "is_rotary"_a, "window"_a)
      .def("normalize", &OwnedProgram::normalize, "buffer"_a, "norm"_a)
      .def("run", &OwnedProgram::run, array_arg("hidden"), "cache"_a, "past"_a,
           array_arg("positions"), array_arg("mask").none(), array_arg("frequencies"),
           "rotary_scale"_a, "threads"_a, no_gil);
}

}  // namespace fewbits::bindings
