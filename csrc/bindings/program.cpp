// The binding that checks a batch against a program's steps, and runs them.
#include "bindings/program.h"

#include "bindings/cache.h"

namespace fewbits::bindings {
namespace {

// An array with any strides but for the last, which is 1. An axis of size 1 is broadcast.
template <class T, int Dimensions>
using Strided = nb::ndarray<const T, nb::ndim<Dimensions>, nb::device::cpu>;
// Its tokens, whether it decodes, its first table and its slot.
using SpanArg = std::tuple<int64_t, bool, int64_t, int64_t>;
// The index of its first page, or nothing for a ring; and the pages.
using TableArg = std::pair<std::optional<int64_t>, std::vector<const OwnedPage*>>;
// Lengths, a mask, whether it is complete, a bias, a rotary table's cosines, sines and pairs, and
// each row's later keys.
using ContextArg =
    std::tuple<std::vector<int64_t>, std::optional<Strided<bool, 3>>, bool,
               std::optional<Strided<float, 4>>, std::optional<std::tuple<Floats, Floats, int>>,
               std::optional<Vector<const int64_t>>>;
// The states and the logs, each for all recurrent layers or none; and the entries to replay and
// log.
using RecurrenceArg =
    std::tuple<std::vector<Rows<float>>, std::vector<Rows<float>>, int64_t, int64_t>;

// Returns the stride of an axis that has `size` entries or is broadcast.
template <class A>
int64_t stride_of(const A& array, int axis, int64_t size) {
  const size_t last = array.ndim() - 1;
  require(array.shape(last) > 0 && (array.stride(last) == 1 || array.shape(last) == 1),
          "the last axis is not contiguous");
  require(array.shape(axis) == 1 || int64_t(array.shape(axis)) == size,
          "a mask or a bias does not match the tokens");
  return array.shape(axis) == 1 ? 0 : array.stride(axis);
}

bool are_alike(const CacheFormat& a, const CacheFormat& b) {
  const auto sizes = [](const CacheFormat& f) {
    return std::tuple(f.element->bits, f.scale ? f.scale->bits : 0, f.dims, f.group, f.rotation);
  };
  return sizes(a) == sizes(b);
}

// Holds what a ForwardPass points to.
class Batch {
 public:
  Batch(const std::vector<SpanArg>& spans, const std::vector<TableArg>& tables,
        const std::vector<std::pair<int64_t, int64_t>>& places,
        const std::vector<ContextArg>& contexts, const std::vector<RecurrenceArg>& recurrences)
      : given_(contexts), given_recurrences_(recurrences) {
    require(!spans.empty() && spans.size() < 1 << 20, "bad batch");
    for (const SpanArg& each : spans) add_span(each);
    pages_.reserve(tables.size());
    for (const TableArg& each : tables) add_table(each);
    for (const auto& [table, slot] : places) places_.push_back({table, slot});
    for (const ContextArg& each : contexts) add_context(each);
    pass.spans = spans_.data(), pass.span_of_row = span_of_row_.data(),
    pass.tables = tables_.data();
    pass.places = places_.data(), pass.contexts = contexts_.data();
  }

  template <class Stateless>
  void require_fit(const Stateless&) const {}

  void require_fit(const Convolve& c) { add_layer(c.layer, c.taps * c.channels, c.channels); }

  void require_fit(const Scan& s) {
    add_layer(s.layer, int64_t{s.heads} * s.key_dims * s.value_dims,
              int64_t{s.heads} * (s.key_dims + s.value_dims + 1));
  }

  void require_fit(const Attend& a) const {
    require(size_t(a.context) < contexts_.size() && size_t(a.layer) < places_.size(),
            "a context or a cache layer is missing");
    const Context& c = contexts_[a.context];
    const auto& bias = std::get<3>(given_[a.context]);
    require(!a.is_rotary || (c.rotary.cos && 2 * c.rotary.pairs <= a.dims),
            "the rotary table does not match the heads");
    require(!bias || a.heads == 0 || bias->shape(1) == 1 || int(bias->shape(1)) == a.heads,
            "the bias does not match the heads");
    const Place place = places_[a.layer];
    const Page* first_page = nullptr;
    for (size_t i = 0; i < spans_.size(); ++i) {
      const int64_t index = spans_[i].first_table + place.table, slot = spans_[i].slot + place.slot;
      require(index >= 0 && size_t(index) < tables_.size(), "a page table is missing");
      const PageTable& table = tables_[index];
      const Page& page = *table.pages[0];
      if (i == 0) first_page = &page;
      require(a.kv_heads == page.heads && a.dims == page.format.dims && slot >= 0 &&
                  slot < page.slots && (a.heads == 0 || page.format.group % 16 == 0),
              "the cache does not match the model");
      require(a.keys.buffer < 0 || page.has_values == (a.values.buffer >= 0),
              "the cache does not match the values");
      require(are_alike(page.format, first_page->format), "the caches differ in their formats");

      const int64_t length = c.lengths[i], tokens = spans_[i].tokens;
      const bool appends = a.keys.buffer >= 0;
      require(length >= (appends || a.is_causal ? tokens : 1) && length < INT32_MAX, "bad length");
      int64_t seen = length;
      if (c.mask.data && c.mask.is_complete) {
        seen = std::min(seen, c.mask.width);
      } else if (a.is_causal) {
        seen = std::min(seen, std::min(a.window, length) - 1 + tokens);
      }
      require(!bias || seen <= c.bias.width, "the bias does not match the keys");
      require(!c.mask.data || seen <= c.mask.width, "the mask does not match the keys");
      const int64_t used = std::max(a.heads ? seen : 0, appends ? tokens : 0);
      const int64_t begin = table.first * page.tokens,
                    held = int64_t(pages_[index].size()) * page.tokens;
      require(table.is_ring ? used <= held : begin <= length - used && length <= begin + held,
              "the cache lacks tokens that are needed");
    }
  }

  ForwardPass pass{};

 private:
  // Checks each span's state and log of a recurrent layer, and lists them for the kernel.
  void add_layer(size_t layer, int64_t state_size, int64_t entry_size) {
    require(given_recurrences_.size() == spans_.size(), "each span needs its recurrent states");
    layers_.resize(2 * spans_.size()), recurrences_.resize(spans_.size());
    for (size_t i = 0; i < spans_.size(); ++i) {
      const auto& [states, logs, replayed, logged] = given_recurrences_[i];
      const int64_t entries = std::max(replayed, logged);
      require(
          states.empty() || (layer < states.size() && int64_t(states[layer].size()) == state_size),
          "a recurrent state does not match the model");
      require(replayed >= 0 && logged >= 0 && logged - spans_[i].tokens <= replayed &&
                  (entries == 0 || (!states.empty() && layer < logs.size() &&
                                    entries <= int64_t(logs[layer].size()) / entry_size)),
              "a log does not match its entries");
      std::vector<float*>&own_states = layers_[2 * i], &own_logs = layers_[2 * i + 1];
      if (own_states.size() <= layer) own_states.resize(layer + 1), own_logs.resize(layer + 1);
      own_states[layer] = states.empty() ? nullptr : states[layer].data();
      own_logs[layer] = entries ? logs[layer].data() : nullptr;
      recurrences_[i] = {own_states.data(), own_logs.data(), replayed, logged};
    }
    pass.recurrences = recurrences_.data();
  }

  void add_span(const SpanArg& given) {
    const auto [tokens, is_decode, first_table, slot] = given;
    require(tokens > 0 && tokens < INT32_MAX - pass.rows, "bad span");
    require(!is_decode || pass.decode_spans == pass.span_count, "the spans that decode come first");
    spans_.push_back({pass.rows, tokens, first_table, slot});
    span_of_row_.insert(span_of_row_.end(), tokens, int32_t(pass.span_count++));
    pass.rows += tokens, pass.decode_spans += is_decode, pass.decode_rows += is_decode * tokens;
  }

  void add_table(const TableArg& given) {
    const auto& [first, pages] = given;
    require(first ? !pages.empty() && *first >= 0 && *first < INT32_MAX : pages.size() == 1,
            "bad page table");
    std::vector<const Page*>& own = pages_.emplace_back();
    for (const OwnedPage* owned : pages) {
      require(owned, "a page is missing");
      const Page &page = owned->page, &model = pages[0]->page;
      require(are_alike(page.format, model.format) && page.slots == model.slots &&
                  page.heads == model.heads && page.tokens == model.tokens &&
                  page.has_values == model.has_values,
              "the pages of a table differ");
      own.push_back(&page);
    }
    tables_.push_back({own.data(), first.value_or(0), !first});
  }

  void add_context(const ContextArg& given) {
    const auto& [lengths, mask, is_complete, bias, rotary, later_keys] = given;
    const int64_t count = pass.span_count, tokens = spans_[0].tokens;
    require(int64_t(lengths.size()) == count, "each span needs a length");
    for (const Span& span : spans_)
      require(span.tokens == tokens || !(mask || bias), "a mask or a bias needs spans of one size");
    Context& c = contexts_.emplace_back(Context{lengths.data(), {}, {}, {}, nullptr});
    if (later_keys) {
      c.later_keys = later_keys->data();
      const auto is_count = [](int64_t count) { return count >= 0 && count < INT32_MAX; };
      require(int64_t(later_keys->size()) == pass.rows &&
                  std::all_of(c.later_keys, c.later_keys + pass.rows, is_count) &&
                  std::count(c.later_keys, c.later_keys + pass.decode_rows, 0) == pass.decode_rows,
              "the later keys do not match the tokens");
    }
    if (mask) {
      c.mask = {reinterpret_cast<const uint8_t*>(mask->data()), stride_of(*mask, 0, count),
                stride_of(*mask, 1, tokens), int64_t(mask->shape(2)), is_complete};
    }
    if (bias) {
      c.bias = {bias->data(), stride_of(*bias, 0, count), stride_of(*bias, 1, bias->shape(1)),
                stride_of(*bias, 2, tokens), int64_t(bias->shape(3))};
    }
    if (rotary) {
      const auto& [cos, sin, pairs] = *rotary;
      require(cos.ndim() > 0 && cos.size() > 0, "the rotary table is empty");
      const int64_t width = cos.shape(cos.ndim() - 1), rows = cos.size() / width;
      require(has_rows(sin, rows, width) && pairs > 0 && pairs <= width && pass.rows % rows == 0,
              "the cosines and the sines do not match the tokens");
      c.rotary = {cos.data(), sin.data(), rows, width, pairs};
    }
  }

  const std::vector<ContextArg>& given_;
  const std::vector<RecurrenceArg>& given_recurrences_;
  std::vector<Recurrence> recurrences_;
  std::vector<std::vector<float*>> layers_;  // each span's states, and then its logs
  std::vector<Span> spans_;
  std::vector<int32_t> span_of_row_;
  std::vector<std::vector<const Page*>> pages_;
  std::vector<PageTable> tables_;
  std::vector<Place> places_;
  std::vector<Context> contexts_;
};

// Runs the steps from `first` up to `end`. `arrays` are the first buffers.
void run(const OwnedProgram& program, size_t first, size_t end,
         const std::vector<Rows<float>>& arrays, const std::vector<SpanArg>& spans,
         const std::vector<TableArg>& tables,
         const std::vector<std::pair<int64_t, int64_t>>& places,
         const std::vector<ContextArg>& contexts, const std::vector<RecurrenceArg>& recurrences,
         bool is_batch_invariant, int threads) {
  require(first <= end && end <= program.steps.size(), "no such steps");
  Batch batch(spans, tables, places, contexts, recurrences);
  std::vector<float*> buffers(program.widths.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    require(int64_t(arrays[i].size()) == batch.pass.rows * program.width(int(i)),
            "an input does not match the model");
    buffers[i] = arrays[i].data();
  }
  batch.pass.buffers = buffers.data(), batch.pass.is_batch_invariant = is_batch_invariant;
  const Program steps{program.steps.data() + first, int(end - first), program.widths.data(),
                      int(program.widths.size())};
  for_each_step(steps, [&](const auto& step) { batch.require_fit(step); });
  program.kernels.run_program(steps, batch.pass, threads);
}

int add_buffer(OwnedProgram& program, int64_t width) {
  require(width > 0 && width < INT32_MAX, "bad width");
  program.widths.push_back(width);
  return int(program.widths.size()) - 1;
}

}  // namespace

void define_program(nb::module_& m) {
  nb::class_<OwnedProgram> program(m, "Program");
  program.def(nb::init<const Kernels&>(), "kernels"_a)
      .def("__len__", [](const OwnedProgram& self) { return self.steps.size(); })
      .def("add_buffer", add_buffer, "width"_a)
      .def("run", run, "first"_a, "end"_a, array_arg("arrays"), "spans"_a, "tables"_a, "places"_a,
           array_arg("contexts"), array_arg("recurrences"), "is_batch_invariant"_a, "threads"_a,
           no_gil);
  define_steps(m, program);
}

}  // namespace fewbits::bindings
