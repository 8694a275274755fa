// Bindings that build a fused forward pass as a list of steps, and run it.
#include <list>

#include "bindings/cache.h"
#include "bindings/tiled_weight.h"

namespace fewbits::bindings {
namespace {

using Floats = Rows<const float>;
using MaybeFloats = std::optional<Floats>;
// An array with any strides but for the last, which is 1. An axis of size 1 is broadcast.
template <class T, int Dimensions>
using Strided = nb::ndarray<const T, nb::ndim<Dimensions>, nb::device::cpu>;

// Returns the stride of an axis that has `size` entries or is broadcast.
template <class A>
int64_t stride_of(const A& array, int axis, int64_t size) {
  const size_t last = array.ndim() - 1;
  require(array.shape(last) > 0 && (array.stride(last) == 1 || array.shape(last) == 1),
          "the last axis is not contiguous");
  require(array.shape(axis) == 1 || int64_t(array.shape(axis)) == size,
          "a mask, bias or rotary table does not match the tokens");
  return array.shape(axis) == 1 ? 0 : array.stride(axis);
}

// Checks each step as it is added, and keeps its plain parameters alive. The caller keeps the
// packed weights alive. steps.h explains the arguments.
class OwnedProgram {
 public:
  // Whether it subtracts the mean, its weight, bias, epsilon and offset.
  using NormArg = std::optional<std::tuple<bool, MaybeFloats, MaybeFloats, float, float>>;
  using OperandArg = std::optional<std::tuple<int, int64_t, int64_t>>;
  // The activations' group and whether their scales are float16, or nothing for float compute.
  using Int8Arg = std::optional<std::pair<int64_t, bool>>;
  using TargetArg =
      std::tuple<const TiledWeight*, MaybeFloats, int64_t, Epilogue::Kind, Activation, float>;
  using StackArg = std::tuple<const TiledWeight*, MaybeFloats, Int8Arg>;
  using RoutingArg =
      std::tuple<int, Routing::Scores, bool, MaybeFloats, int, int, float, MaybeFloats>;
  using Table = Strided<float, 3>;
  // Lengths, a mask, whether it is complete, a bias, and a rotary table's cosines, sines and pairs.
  using ContextArg =
      std::tuple<std::vector<int64_t>, std::optional<Strided<bool, 3>>, bool,
                 std::optional<Strided<float, 4>>, std::optional<std::tuple<Table, Table, int>>>;

  explicit OwnedProgram(const Kernels& k) : kernels_(k) {}

  int add_buffer(int64_t width) {
    require(width > 0 && width < INT32_MAX, "bad width");
    widths_.push_back(width);
    return int(widths_.size()) - 1;
  }

  void project(int input, int output, NormArg norm, const std::vector<TargetArg>& targets,
               Int8Arg int8) {
    require(input != output && !targets.empty() && targets.size() <= 3, "bad projection");
    const TiledWeight& first = *std::get<0>(targets[0]);
    Projection p = projection_of(first, int8);
    p.norm = keep(norm, width(input));
    for (const auto& [tiled, bias, column, kind, activation, scale] : targets) {
      const Weight& w = tiled->weight();
      require(tiled->is_like(first, kernels_), "the weights of one projection are stored alike");
      require(w.shape.cols == width(input) && column >= 0 && column + w.shape.rows <= width(output),
              "a weight does not match its buffers");
      require(kind != Epilogue::Kind::gate || w.shape.rows == first.weight().shape.rows,
              "a gate matches what it gates");
      p.outputs[p.count++] = {&w, keep(bias, w.shape.rows), column, {kind, activation, scale}};
    }
    add(Step::Kind::project).project = {input, output, p};
  }

  void dense(int input, int output, Floats weight, MaybeFloats bias) {
    require(input != output && has_rows(weight, width(output), width(input)),
            "a weight does not match its buffers");
    const Dense step{input, output, keep(weight, weight.size()), keep(bias, width(output))};
    add(Step::Kind::dense).dense = step;
  }

  void elementwise(OperandArg x, OperandArg factor, OperandArg out, int64_t count, int64_t size,
                   bool is_x_scalar, NormArg norm, Activation activation, float scale,
                   MaybeFloats learned_scale, bool adds) {
    require(x && out && count > 0 && size > 0, "bad elementwise step");
    const int64_t values = is_x_scalar ? 1 : size;
    const Elementwise step{checked(x, count, values),
                           checked(factor, count, size),
                           checked(out, count, size),
                           count,
                           size,
                           is_x_scalar,
                           keep(norm, values),
                           activation,
                           scale,
                           keep(learned_scale, 1),
                           adds};
    add(Step::Kind::elementwise).elementwise = step;
  }

  void attention(OperandArg queries, OperandArg keys, OperandArg values, int output, int layer,
                 int context, int heads, int kv_heads, int dims, float scale, NormArg query_norm,
                 NormArg key_norm, NormArg value_norm, bool is_rotary, bool is_causal,
                 int64_t window, float soft_cap, MaybeFloats sinks) {
    require(layer >= 0 && context >= 0 && kv_heads > 0 && heads >= 0 && heads % kv_heads == 0 &&
                dims > 0 && dims % 16 == 0 && window > 0 && bool(queries) == (heads > 0) &&
                bool(keys) == bool(values),
            "bad attention");
    require(!queries || width(output) == int64_t{heads} * dims,
            "the heads do not match their buffers");
    const Attention step{checked(queries, heads, dims),
                         checked(keys, kv_heads, dims),
                         checked(values, kv_heads, dims),
                         output,
                         layer,
                         context,
                         heads,
                         kv_heads,
                         dims,
                         scale,
                         keep(query_norm, dims),
                         keep(key_norm, dims),
                         keep(value_norm, dims),
                         is_rotary,
                         is_causal,
                         window,
                         soft_cap,
                         keep(sinks, heads)};
    add(Step::Kind::attention).attention = step;
  }

  void experts(int input, int logits, int output, const RoutingArg& routing,
               const StackArg& gate_up, const StackArg& down, Activation activation, float limit,
               float alpha, bool adds) {
    const auto& [top_k, scores, normalizes, bias, groups, top_groups, scale, scales] = routing;
    const int count = int(width(logits));
    require(groups > 0 && count % groups == 0 && top_groups > 0 && top_groups <= groups &&
                top_k > 0 && top_k <= count / groups * top_groups,
            "bad routing");
    const int64_t inner = std::get<0>(down)->weight().shape.cols;
    const Experts step{input,
                       logits,
                       output,
                       {count, top_k, scores, normalizes, keep(bias, count), groups, top_groups,
                        scale, keep(scales, count)},
                       stack(gate_up, count, {2 * inner, width(input)}),
                       stack(down, count, {width(output), inner}),
                       activation,
                       limit,
                       alpha,
                       adds};
    add(Step::Kind::experts).experts = step;
  }

  // `arrays` are the first buffers: the inputs and the results. `first_layers` may be empty.
  void run(int64_t sequences, int64_t tokens, int64_t first_sequence,
           const std::vector<Rows<float>>& arrays, const std::vector<const OwnedLayer*>& cache,
           const std::vector<ContextArg>& given, int threads,
           const std::vector<int64_t>& first_layers) const {
    require(sequences > 0 && tokens > 0 && first_sequence >= 0 && !arrays.empty() &&
                double(sequences) * double(tokens) < 0x1p31 && sequences < 1 << 20,
            "bad batch");
    require(first_layers.empty() ||
                (int64_t(first_layers.size()) == sequences && tokens == 1 && first_sequence == 0),
            "each token needs a cache");
    for (const int64_t first : first_layers)
      require(first >= 0 && size_t(first) < cache.size(), "a cache layer is missing");
    std::vector<float*> buffers(widths_.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      require(int64_t(arrays[i].size()) == sequences * tokens * width(int(i)),
              "an input does not match the model");
      buffers[i] = arrays[i].data();
    }
    std::vector<CacheLayer> layers;
    for (const OwnedLayer* owned : cache) {
      require(owned, "a cache layer is missing");
      layers.push_back(owned->layer);
    }
    std::vector<Context> contexts;
    for (const ContextArg& each : given) contexts.push_back(checked(each, sequences, tokens));
    const ForwardPass pass{sequences,
                           tokens,
                           first_sequence,
                           buffers.data(),
                           layers.data(),
                           contexts.data(),
                           first_layers.empty() ? nullptr : first_layers.data()};
    for (const Step& step : steps_) {
      if (step.kind != Step::Kind::attention) continue;
      const Attention& a = step.attention;
      require(size_t(a.context) < contexts.size(), "a context is missing");
      require_fit(a, pass, int64_t(layers.size()), std::get<3>(given[a.context]));
    }
    kernels_.run_program({steps_.data(), int(steps_.size()), widths_.data(), int(widths_.size())},
                         pass, threads);
  }

 private:
  Step& add(Step::Kind kind) {
    steps_.emplace_back().kind = kind;
    return steps_.back();
  }
  int64_t width(int buffer) const {
    require(buffer >= 0 && size_t(buffer) < widths_.size(), "no such buffer");
    return widths_[buffer];
  }
  // Checks the size of an array, keeps it alive, and returns its data.
  const float* keep(const MaybeFloats& values, int64_t size) {
    if (!values) return nullptr;
    require(int64_t(values->size()) == size, "a norm or a bias has the wrong size");
    return kept_.emplace_back(*values).data();
  }
  Norm keep(const NormArg& norm, int64_t size) {
    if (!norm) return {};
    const auto& [is_centered, weight, bias, epsilon, offset] = *norm;
    return {is_centered ? Norm::Kind::layer : Norm::Kind::rms, keep(weight, size), keep(bias, size),
            epsilon, offset};
  }

  static Projection projection_of(const TiledWeight& weight, Int8Arg int8) {
    return int8 ? weight.integer_projection(int8->first, int8->second) : Projection{};
  }
  Projection stack(const StackArg& given, int count, Shape each) {
    const auto& [tiled, bias, int8] = given;
    const Weight& w = tiled->weight();
    const auto bytes = [&](int64_t rows) {
      return kernels_.tiled_bytes({rows, 1}, *w.codes.element, Part::codes);
    };
    const bool is_whole_strips = bytes(each.rows) < bytes(each.rows + 1);
    require(tiled->is_like(*tiled, kernels_) && is_whole_strips &&
                w.shape.rows == count * each.rows && w.shape.cols == each.cols,
            "the experts do not match their buffers");
    Projection p = projection_of(*tiled, int8);
    p.outputs[p.count++] = {&w, keep(bias, w.shape.rows), 0, {}};
    return p;
  }

  Operand checked(const OperandArg& given, int64_t count, int64_t size) const {
    if (!given) return {};
    const auto [buffer, column, stride] = *given;
    require(column >= 0 && stride >= 0 &&
                double(column) + double(count - 1) * double(stride) + double(size) <= width(buffer),
            "an operand lies outside its buffer");
    return {buffer, column, stride};
  }

  static Context checked(const ContextArg& given, int64_t sequences, int64_t tokens) {
    const auto& [lengths, mask, is_complete, bias, rotary] = given;
    require(int64_t(lengths.size()) == sequences, "each sequence needs a length");
    Context c{lengths.data(), {}, {}, {}};
    if (mask) {
      c.mask = {reinterpret_cast<const uint8_t*>(mask->data()), stride_of(*mask, 0, sequences),
                stride_of(*mask, 1, tokens), int64_t(mask->shape(2)), is_complete};
    }
    if (bias) {
      c.bias = {bias->data(), stride_of(*bias, 0, sequences), stride_of(*bias, 1, bias->shape(1)),
                stride_of(*bias, 2, tokens), int64_t(bias->shape(3))};
    }
    if (rotary) {
      const auto& [cos, sin, pairs] = *rotary;
      c.rotary = {cos.data(), sin.data(), stride_of(cos, 0, sequences), stride_of(cos, 1, tokens),
                  pairs};
      require(stride_of(sin, 0, sequences) == c.rotary.sequence_stride &&
                  stride_of(sin, 1, tokens) == c.rotary.token_stride && pairs > 0 &&
                  size_t(pairs) <= std::min(cos.shape(2), sin.shape(2)),
              "the cosines and the sines do not match");
    }
    return c;
  }

  static bool are_alike(const CacheFormat& a, const CacheFormat& b) {
    const auto sizes = [](const CacheFormat& f) {
      return std::tuple(f.element->bits, f.scale ? f.scale->bits : 0, f.group, f.rotation);
    };
    return sizes(a) == sizes(b);
  }

  static void require_fit(const Attention& a, const ForwardPass& pass, int64_t layers,
                          const std::optional<Strided<float, 4>>& bias) {
    const auto layer_of = [&](int64_t sequence) -> const CacheLayer& {
      const int64_t index = (pass.first_layers ? pass.first_layers[sequence] : 0) + a.layer;
      require(index < layers, "a cache layer is missing");
      return pass.layers[index];
    };
    const Context& c = pass.contexts[a.context];
    require(!a.is_rotary || (c.rotary.cos && 2 * c.rotary.pairs <= a.dims),
            "the rotary table does not match the heads");
    require(!bias || a.heads == 0 || bias->shape(1) == 1 || int(bias->shape(1)) == a.heads,
            "the bias does not match the heads");
    const bool ends_in_queries = a.keys.buffer >= 0 || a.is_causal;
    for (int64_t i = 0; i < pass.sequences; ++i) {
      const CacheLayer& layer = layer_of(i);
      require(a.kv_heads == layer.heads && a.dims == layer.format.dims &&
                  (pass.first_layers || pass.first_sequence <= layer.sequences - pass.sequences) &&
                  (a.heads == 0 || layer.format.group % 16 == 0),
              "the cache does not match the model");
      require(are_alike(layer.format, layer_of(0).format), "the caches differ in their formats");
      const int64_t length = c.lengths[i];
      require(length >= (ends_in_queries ? pass.tokens : 1) && length < INT32_MAX, "bad length");
      int64_t seen = length;
      if (c.mask.data && c.mask.is_complete) {
        seen = std::min(seen, c.mask.width);
      } else if (a.is_causal) {
        seen = std::min(seen, std::min(a.window, length) - 1 + pass.tokens);
      }
      require(a.heads == 0 || seen <= layer.capacity, "the cache has lost keys that are needed");
      require(pass.tokens <= layer.capacity || a.keys.buffer < 0, "the cache is too small");
      require(!bias || seen <= c.bias.width, "the bias does not match the keys");
      require(!c.mask.data || seen <= c.mask.width, "the mask does not match the keys");
    }
  }

  const Kernels& kernels_;
  std::vector<int64_t> widths_;
  std::vector<Step> steps_;
  std::list<Floats> kept_;
};

}  // namespace

void define_program(nb::module_& m) {
  nb::enum_<Epilogue::Kind>(m, "Epilogue")
      .value("store", Epilogue::Kind::store)
      .value("add", Epilogue::Kind::add)
      .value("gate", Epilogue::Kind::gate);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("relu", Activation::relu)
      .value("relu_squared", Activation::relu_squared)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<Routing::Scores>(m, "Scores")
      .value("softmax", Routing::Scores::softmax)
      .value("sigmoid", Routing::Scores::sigmoid)
      .value("given", Routing::Scores::given);
  nb::class_<OwnedProgram>(m, "Program")
      .def(nb::init<const Kernels&>(), "kernels"_a)
      .def("add_buffer", &OwnedProgram::add_buffer, "width"_a)
      .def("project", &OwnedProgram::project, "input"_a, "output"_a, "norm"_a.none(), "targets"_a,
           "int8"_a.none())
      .def("dense", &OwnedProgram::dense, "input"_a, "output"_a, array_arg("weight"),
           array_arg("bias").none())
      .def("elementwise", &OwnedProgram::elementwise, "x"_a, "factor"_a.none(), "out"_a, "count"_a,
           "size"_a, "is_x_scalar"_a, "norm"_a.none(), "activation"_a, "scale"_a,
           "learned_scale"_a.none(), "adds"_a)
      .def("attention", &OwnedProgram::attention, "queries"_a.none(), "keys"_a.none(),
           "values"_a.none(), "output"_a, "layer"_a, "context"_a, "heads"_a, "kv_heads"_a, "dims"_a,
           "scale"_a, "query_norm"_a.none(), "key_norm"_a.none(), "value_norm"_a.none(),
           "is_rotary"_a, "is_causal"_a, "window"_a, "soft_cap"_a, "sinks"_a.none())
      .def("experts", &OwnedProgram::experts, "input"_a, "logits"_a, "output"_a, "routing"_a,
           "gate_up"_a, "down"_a, "activation"_a, "limit"_a, "alpha"_a, "adds"_a)
      .def("run", &OwnedProgram::run, "sequences"_a, "tokens"_a, "first_sequence"_a,
           array_arg("arrays"), "cache"_a, array_arg("contexts"), "threads"_a,
           "first_layers"_a = std::vector<int64_t>(), no_gil);
}

}  // namespace fewbits::bindings
