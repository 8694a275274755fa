// Bindings that check a step and add it to a program. steps.h explains the arguments.
#include "bindings/program.h"
#include "bindings/tiled_weight.h"

namespace fewbits::bindings {
namespace {

// The fields of ActivationScaling, or nothing for float compute.
using Int8Arg = std::optional<std::tuple<int64_t, bool, bool>>;
using TargetArg =
    std::tuple<const TiledWeight*, MaybeFloats, int64_t, Epilogue::Kind, Activation, float>;
using StackArg = std::tuple<const TiledWeight*, MaybeFloats, Int8Arg>;
using RoutingArg =
    std::tuple<int, Routing::Scores, bool, MaybeFloats, int, int, float, MaybeFloats>;

Projection projection_of(const TiledWeight* weight, Int8Arg int8) {
  require(weight, "a weight is missing");
  if (!int8) return {};
  const auto [group, float16_scales, may_fold] = *int8;
  return weight->integer_projection({group, float16_scales, may_fold});
}

void project(OwnedProgram& to, int input, int output, NormArg norm,
             const std::vector<TargetArg>& targets, Int8Arg int8) {
  require(input != output && !targets.empty() && targets.size() <= 3, "bad projection");
  const TiledWeight* first = std::get<0>(targets[0]);
  Projection p = projection_of(first, int8);
  p.norm = to.keep(norm, to.width(input));
  for (const auto& [tiled, bias, column, kind, activation, scale] : targets) {
    require(tiled && tiled->is_like(*first, to.kernels),
            "the weights of one projection are stored alike");
    const Weight& w = tiled->weight();
    require(
        w.shape.cols == to.width(input) && column >= 0 && column + w.shape.rows <= to.width(output),
        "a weight does not match its buffers");
    require(kind != Epilogue::Kind::gate || w.shape.rows == first->weight().shape.rows,
            "a gate matches what it gates");
    require(!w.residual || (targets.size() == 1 && kind == Epilogue::Kind::store &&
                            activation == Activation::none),
            "a weight with a residual is projected alone, with no epilogue");
    p.outputs[p.count++] = {&w, to.keep(bias, w.shape.rows), column, {kind, activation, scale}};
  }
  to.add(Project{input, output, p});
}

void dense(OwnedProgram& to, int input, OperandArg out, Floats weight, MaybeFloats bias,
           float scale, bool adds) {
  const int64_t outputs = weight.size() / to.width(input);
  require(out && input != std::get<0>(*out) && outputs > 0 &&
              has_rows(weight, outputs, to.width(input)),
          "a weight does not match its buffers");
  to.add(Dense{input, to.checked(out, 1, outputs), outputs, to.keep(weight, weight.size()),
               to.keep(bias, outputs), scale, adds});
}

void elementwise(OwnedProgram& to, OperandArg x, OperandArg factor, OperandArg out, int64_t count,
                 int64_t size, bool is_x_scalar, NormArg norm, Activation activation, float scale,
                 MaybeFloats learned_scale, bool adds) {
  require(x && out && count > 0 && size > 0, "bad elementwise step");
  const int64_t values = is_x_scalar ? 1 : size;
  to.add(Elementwise{to.checked(x, count, values), to.checked(factor, count, size),
                     to.checked(out, count, size), count, size, is_x_scalar, to.keep(norm, values),
                     activation, scale, to.keep(learned_scale, 1), adds});
}

void attend(OwnedProgram& to, OperandArg queries, OperandArg keys, OperandArg values, int output,
            int layer, int context, int heads, int kv_heads, int dims, float scale,
            NormArg query_norm, NormArg key_norm, NormArg value_norm, bool is_rotary,
            bool is_causal, int64_t window, float soft_cap, MaybeFloats sinks, Pairing pairing,
            int64_t first_key) {
  require(layer >= 0 && context >= 0 && kv_heads > 0 && heads >= 0 && heads % kv_heads == 0 &&
              dims > 0 && dims % 16 == 0 && window > 0 && bool(queries) == (heads > 0) &&
              (keys || !values) && first_key >= 0,
          "bad attention");
  require(!queries || to.width(output) == int64_t{heads} * dims,
          "the heads do not match their buffers");
  to.add(Attend{to.checked(queries, heads, dims),
                to.checked(keys, kv_heads, dims),
                to.checked(values, kv_heads, dims),
                output,
                layer,
                context,
                heads,
                kv_heads,
                dims,
                scale,
                to.keep(query_norm, dims),
                to.keep(key_norm, dims),
                to.keep(value_norm, dims),
                is_rotary,
                is_causal,
                window,
                soft_cap,
                to.keep(sinks, heads),
                pairing,
                first_key});
}

void convolve(OwnedProgram& to, OperandArg x, OperandArg out, int layer, Floats weight,
              MaybeFloats bias, Activation activation) {
  require(x && out && std::get<0>(*x) != std::get<0>(*out) && layer >= 0 && weight.ndim() == 2 &&
              weight.size() > 0 && weight.size() < INT32_MAX && weight.shape(0) % 16 == 0,
          "bad convolution");
  const int64_t channels = weight.shape(0);
  to.add(Convolve{to.checked(x, 1, channels), to.checked(out, 1, channels), channels,
                  int(weight.shape(1)), layer, to.keep(weight, weight.size()),
                  to.keep(bias, channels), activation});
}

void scan(OwnedProgram& to, OperandArg queries, OperandArg keys, OperandArg values,
          OperandArg time_steps, OperandArg strengths, int output, int layer, int heads,
          int key_heads, int key_dims, int value_dims, Floats log_rates, Floats time_bias,
          MaybeFloats skips, float least_step, float most_step) {
  require(queries && keys && values && time_steps && layer >= 0 && heads > 0 && key_heads > 0 &&
              heads % key_heads == 0 && key_dims > 0 && key_dims < 1 << 15 && value_dims > 0 &&
              value_dims < 1 << 15 && value_dims % 16 == 0 &&
              to.width(output) == int64_t{heads} * value_dims,
          "bad scan");
  to.add(Scan{to.checked(queries, key_heads, key_dims), to.checked(keys, key_heads, key_dims),
              to.checked(values, heads, value_dims), to.checked(time_steps, heads, 1),
              to.checked(strengths, heads, 1), output, layer, heads, key_heads, key_dims,
              value_dims, to.keep(log_rates, heads), to.keep(time_bias, heads),
              to.keep(skips, heads), least_step, most_step});
}

Projection stack(OwnedProgram& to, const StackArg& given, int count, Shape each) {
  const auto& [tiled, bias, int8] = given;
  Projection p = projection_of(tiled, int8);
  p.scaling.may_fold = false;  // Each matrix gets too few rows to repay it.
  const Weight& w = tiled->weight();
  require(!w.residual, "a stack of matrices has no residual");
  const auto bytes = [&](int64_t rows) {
    return to.kernels.tiled_bytes({rows, 1}, *w.codes.element, Part::codes);
  };
  const bool is_whole_strips = bytes(each.rows) < bytes(each.rows + 1);
  require(tiled->is_like(*tiled, to.kernels) && is_whole_strips &&
              w.shape.rows == count * each.rows && w.shape.cols == each.cols,
          "a stack does not match its buffers");
  p.outputs[p.count++] = {&w, to.keep(bias, w.shape.rows), 0, {}};
  return p;
}

void project_heads(OwnedProgram& to, OperandArg x, OperandArg out, int heads,
                   const StackArg& matrices) {
  require(x && out && std::get<0>(*x) != std::get<0>(*out) && heads > 0 && std::get<0>(matrices),
          "bad projection");
  const Shape all = std::get<0>(matrices)->weight().shape, each{all.rows / heads, all.cols};
  to.add(ProjectHeads{to.checked(x, heads, each.cols), to.checked(out, heads, each.rows), heads,
                      stack(to, matrices, heads, each)});
}

void experts(OwnedProgram& to, int input, int logits, int output, const RoutingArg& routing,
             const StackArg& gate_up, const StackArg& down, Activation activation, float limit,
             float alpha, bool adds, bool is_gated) {
  const auto& [top_k, scores, normalizes, bias, groups, top_groups, scale, scales] = routing;
  const int count = int(to.width(logits));
  require(groups > 0 && count % groups == 0 && top_groups > 0 && top_groups <= groups &&
              top_k > 0 && top_k <= count / groups * top_groups && std::get<0>(down) &&
              (is_gated || limit == 0),
          "bad routing");
  const int64_t inner = std::get<0>(down)->weight().shape.cols;
  const Routing checked{count,
                        top_k,
                        scores,
                        normalizes,
                        to.keep(bias, count),
                        groups,
                        top_groups,
                        scale,
                        to.keep(scales, count)};
  to.add(Experts{input, logits, output, checked,
                 stack(to, gate_up, count, {(1 + is_gated) * inner, to.width(input)}),
                 stack(to, down, count, {to.width(output), inner}), activation, limit, alpha, adds,
                 is_gated});
}

}  // namespace

void define_steps(nb::module_& m, nb::class_<OwnedProgram>& program) {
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
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh);
  nb::enum_<Pairing>(m, "Pairing")
      .value("halves", Pairing::halves)
      .value("neighbours", Pairing::neighbours)
      .value("neighbours_to_halves", Pairing::neighbours_to_halves);
  nb::enum_<Routing::Scores>(m, "Scores")
      .value("softmax", Routing::Scores::softmax)
      .value("sigmoid", Routing::Scores::sigmoid)
      .value("given", Routing::Scores::given);
  program
      .def("project", project, "input"_a, "output"_a, "norm"_a.none(), "targets"_a, "int8"_a.none())
      .def("dense", dense, "input"_a, "out"_a, array_arg("weight"), array_arg("bias").none(),
           "scale"_a, "adds"_a)
      .def("elementwise", elementwise, "x"_a, "factor"_a.none(), "out"_a, "count"_a, "size"_a,
           "is_x_scalar"_a, "norm"_a.none(), "activation"_a, "scale"_a, "learned_scale"_a.none(),
           "adds"_a)
      .def("attend", attend, "queries"_a.none(), "keys"_a.none(), "values"_a.none(), "output"_a,
           "layer"_a, "context"_a, "heads"_a, "kv_heads"_a, "dims"_a, "scale"_a,
           "query_norm"_a.none(), "key_norm"_a.none(), "value_norm"_a.none(), "is_rotary"_a,
           "is_causal"_a, "window"_a, "soft_cap"_a, "sinks"_a.none(), "pairing"_a, "first_key"_a)
      .def("project_heads", project_heads, "x"_a, "out"_a, "heads"_a, "matrices"_a)
      .def("convolve", convolve, "x"_a, "out"_a, "layer"_a, array_arg("weight"),
           array_arg("bias").none(), "activation"_a)
      .def("scan", scan, "queries"_a, "keys"_a, "values"_a, "time_steps"_a, "strengths"_a.none(),
           "output"_a, "layer"_a, "heads"_a, "key_heads"_a, "key_dims"_a, "value_dims"_a,
           array_arg("log_rates"), array_arg("time_bias"), array_arg("skips").none(),
           "least_step"_a, "most_step"_a)
      .def("experts", experts, "input"_a, "logits"_a, "output"_a, "routing"_a, "gate_up"_a,
           "down"_a, "activation"_a, "limit"_a, "alpha"_a, "adds"_a, "is_gated"_a);
}

}  // namespace fewbits::bindings
