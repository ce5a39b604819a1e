// This is the module executor.backends.cpu._native. Arrays are numpy views, and results go into the
// caller's.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "matrix.h"
#include "packing.h"
#include "probe.h"
#include "program.h"
#include "require.h"
#include "sampler.h"

namespace specphase {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

template <class Value, size_t kDimensions>
using Array = nb::ndarray<Value, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
template <class Value>
using Column = Array<const Value, 1>;
template <class Value>
using OptionalColumn = std::optional<Column<Value>>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Indices are copied, so that no other thread can change them once they are checked.
Integers copy_of(const Column<std::int64_t>& column) {
  return {column.data(), column.data() + column.size()};
}

Logits view_of(const Array<const float, 2>& logits) {
  return {logits.data(), logits.shape(0), logits.shape(1)};
}

template <class Value, class Field>
void fill_draws(std::vector<Draw>& draws, Field Draw::* field, const OptionalColumn<Value>& column) {
  if (!column) return;
  require(column->size() == draws.size(), "draws need one value for each row of logits");
  for (size_t row = 0; row < draws.size(); ++row) draws[row].*field = static_cast<Field>(column->data()[row]);
}

void choose_into(Context& context, const Array<const float, 2>& logits, const Array<std::int64_t, 2>& chosen,
                 const OptionalColumn<std::int64_t>& keys, const OptionalColumn<float>& temperature,
                 const OptionalColumn<float>& min_p, const OptionalColumn<std::int64_t>& top_k,
                 const OptionalColumn<float>& top_p) {
  require(chosen.shape(0) == logits.shape(0), "chosen must be [rows, count]");
  std::vector<Draw> draws(logits.shape(0));
  fill_draws(draws, &Draw::key, keys);
  fill_draws(draws, &Draw::temperature, temperature);
  fill_draws(draws, &Draw::min_p, min_p);
  fill_draws(draws, &Draw::top_k, top_k);
  fill_draws(draws, &Draw::top_p, top_p);
  choose(context, view_of(logits), draws, chosen.shape(1), chosen.data());
}

void normalize_into(Context& context, const Array<const float, 2>& logits,
                    const Array<float, 1>& normalizers) {
  require(normalizers.size() == logits.shape(0), "normalizers must be [rows]");
  log_normalizers(context, view_of(logits), normalizers.data());
}

template <class Value>
Table<Value> table_of(const Array<const Value, 2>& array) {
  return {array.data(), array.shape(0), array.shape(1)};
}

void fill_with_floats(Program& program, size_t matrix, size_t first,
                      const Array<const std::uint16_t, 2>& weights) {
  pack_floats(program.context(), program.matrix_at(matrix), first, table_of(weights));
}

void fill_with_ggml(Program& program, size_t matrix, size_t first, const std::string& type,
                    const Array<const std::uint8_t, 2>& blocks) {
  pack_ggml(program.context(), program.matrix_at(matrix), first, ggml_type(type), table_of(blocks));
}

void fill_with_codes(Program& program, size_t matrix, size_t first, const Array<const std::uint8_t, 2>& codes,
                     const Array<const Pair, 2>& scales,
                     const std::optional<Array<const std::uint8_t, 2>>& zeros) {
  pack_codes(program.context(), program.matrix_at(matrix), first, table_of(codes), table_of(scales),
             zeros ? table_of(*zeros) : Table<std::uint8_t>{});
}

void decode_into(Program& program, size_t matrix, size_t output, const Array<float, 1>& row) {
  const Matrix& packed = program.matrix_at(matrix);
  require(output < packed.outputs && row.size() == packed.inputs, "the matrix has no such row");
  program.context().kernels.decode(packed, output, row.data());
}

nb::dict ggml_formats() {
  nb::dict formats;
  for (const GgmlType& type : ggml_types()) formats[type.name] = nb::cast(type.format, nb::rv_policy::copy);
  return formats;
}

// Gives the width of the integers that meet these codes, or None for floats.
std::optional<size_t> operand_bits(const Context& context, Codes codes) {
  if (codes == Codes::kBf16 || codes == Codes::kFp8) return std::nullopt;
  return traits_of(codes).fills_bytes ? context.kernels.operand_bits_beside_bytes : 8;
}

void run_experts(Program& program, size_t mixture, const Array<float, 2>& x,
                 const Column<std::int64_t>& experts, const Array<float, 2>& outputs) {
  require(x.shape(0) == experts.size() && outputs.shape(0) == experts.size(), "each row needs one expert");
  program.run_experts(mixture, {x.data(), x.shape(1)}, copy_of(experts), {outputs.data(), outputs.shape(1)});
}

// Calls exchange(mixture, x, experts) with copies, which Python may keep, and takes the outputs from it.
decltype(Exchange::dispatch) dispatch_through(nb::handle exchange) {
  if (exchange.is_none()) return {};
  return [exchange](const Dispatch& dispatch) {
    const nb::gil_scoped_acquire held;
    const size_t rows = dispatch.rows, top_k = dispatch.top_k, width = dispatch.outputs.stride;
    nb::ndarray<nb::numpy, float> x(dispatch.x.data, {rows, width}, {},
                                    {static_cast<std::int64_t>(dispatch.x.stride), 1});
    nb::ndarray<nb::numpy, std::int64_t> experts(const_cast<std::int64_t*>(dispatch.experts), {rows, top_k});
    const auto copy = nb::rv_policy::copy;
    const auto outputs =
        nb::cast<Array<const float, 3>>(exchange(dispatch.mixture, x.cast(copy), experts.cast(copy)));
    require(outputs.shape(0) == rows && outputs.shape(1) == top_k && outputs.shape(2) == width,
            "an exchange must give [rows, top_k, hidden]");
    std::copy_n(outputs.data(), outputs.size(), dispatch.outputs.data);
  };
}

// Likewise, it calls gather(x) with a copy.
decltype(Exchange::gather) gather_through(nb::handle gather) {
  if (gather.is_none()) return {};
  return [gather](Rows x, size_t rows, size_t width) {
    const nb::gil_scoped_acquire held;
    nb::ndarray<nb::numpy, float> own(x.data, {rows, width}, {}, {static_cast<std::int64_t>(x.stride), 1});
    const auto shares = nb::cast<Array<const float, 3>>(gather(own.cast(nb::rv_policy::copy)));
    return std::vector<float>(shares.data(), shares.data() + shares.size());
  };
}

void move_slots(Program& program, const Column<std::int64_t>& sources,
                const Column<std::int64_t>& destinations, const std::vector<size_t>& windows) {
  program.move(copy_of(sources), copy_of(destinations), windows);
}

void commit(Program& program, const Integers& slots, const Array<const std::int64_t, 2>& paths,
            const Column<std::int64_t>& lengths) {
  program.commit(slots, {paths.data(), paths.data() + paths.size()}, paths.shape(1), copy_of(lengths));
}

Plan plan(const Program& program, Integers rows, Integers kv_lens,
          std::map<size_t, std::vector<Integers>> pages, std::optional<Integers> tree_starts,
          Integers state_slots, std::vector<std::optional<std::int64_t>> frozen_at,
          std::optional<Integers> positions) {
  return program.plan({std::move(rows), std::move(kv_lens), std::move(pages), std::move(tree_starts),
                       std::move(state_slots), std::move(frozen_at), std::move(positions)});
}

Report run(Program& program, const Plan& plan, const Column<std::int64_t>& tokens,
           const std::optional<Array<const bool, 2>>& mask, const Column<std::int64_t>& logit_rows,
           const Array<float, 2>& logits, const std::optional<Array<float, 2>>& features,
           const std::optional<Array<const float, 2>>& states, bool states_are_features, nb::handle exchange,
           nb::handle gather) {
  std::optional<Mask> cells;
  if (mask) cells = Mask{reinterpret_cast<const std::uint8_t*>(mask->data()), mask->shape(0), mask->shape(1)};
  States given;
  if (states) given = {states->data(), states->shape(0), states->shape(1), states_are_features};
  const Rows tapped = features ? Rows{features->data(), features->shape(1)} : Rows{nullptr, 0};
  const Outputs outputs{
      {logits.data(), logits.shape(1)}, tapped, logits.shape(0), features ? features->shape(0) : 0};
  return program.run(plan, copy_of(tokens), cells, copy_of(logit_rows), given, outputs,
                     {dispatch_through(exchange), gather_through(gather)});
}

// Gives each layer's (scale, window, soft cap, causal), with None for what is off.
nb::list layers_of(const Report& report) {
  nb::list layers;
  for (const auto& [scale, window, soft_cap, causal] : report.attention.layers) {
    layers.append(nb::make_tuple(scale, window ? std::optional(window) : std::nullopt,
                                 soft_cap > 0 ? std::optional(soft_cap) : std::nullopt, causal));
  }
  return layers;
}

void define(nb::module_& module) {
  // A host may well exit with an engine still alive. NB_DOMAIN keeps this setting to our own module.
  nb::set_leak_warnings(false);
  module.def("instruction_sets", instruction_sets);

  nb::class_<Context>(module, "Context")
      .def(nb::init<const std::string&, size_t>())
      .def("choose", choose_into, "logits"_a, "chosen"_a.noconvert(), "keys"_a = nb::none(),
           "temperature"_a = nb::none(), "min_p"_a = nb::none(), "top_k"_a = nb::none(),
           "top_p"_a = nb::none(), WithoutGil())
      .def("log_normalizers", normalize_into, "logits"_a, "normalizers"_a.noconvert(), WithoutGil())
      .def("operand_bits", operand_bits)
      .def("read_bandwidth", read_bandwidth, WithoutGil())
      .def("peak_arithmetic", peak_arithmetic, WithoutGil())
      .def("close", [](Context& context) { context.close(); }, WithoutGil());

  nb::enum_<Codes>(module, "Codes")
      .value("BF16", Codes::kBf16)
      .value("FP8", Codes::kFp8)
      .value("INT4", Codes::kInt4)
      .value("UINT4", Codes::kUint4)
      .value("INT5", Codes::kInt5)
      .value("UINT5", Codes::kUint5)
      .value("INT6", Codes::kInt6)
      .value("INT8", Codes::kInt8)
      .value("UINT8", Codes::kUint8)
      .value("FP4", Codes::kFp4)
      .value("IQ4", Codes::kIq4);

  nb::enum_<Scales>(module, "Scales")
      .value("NONE", Scales::kNone)
      .value("BF16", Scales::kBf16)
      .value("FP16", Scales::kFp16)
      .value("FP16_AND_MINIMA", Scales::kFp16AndMinima)
      .value("FP32", Scales::kFp32)
      .value("FP32_AND_ZEROS", Scales::kFp32AndZeros)
      .value("BYTES", Scales::kBytes)
      .value("SIX_BITS_AND_MINIMA", Scales::kSixBitsAndMinima);

  nb::class_<Format>(module, "Format")
      .def(nb::init<Codes, Scales, size_t>())
      .def_ro("codes", &Format::codes)
      .def_ro("group", &Format::group)
      .def_prop_ro("bits", [](Format format) {
        return 32.0 * stripe_shape(format, kStripeInputs).lines / kStripeInputs;
      });
  module.def("ggml_formats", ggml_formats);

  nb::enum_<Activation>(module, "Activation")
      .value("IDENTITY", Activation::kIdentity)
      .value("SIGMOID", Activation::kSigmoid)
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu);

  nb::class_<Gate>(module, "Gate")
      .def(nb::init<Activation, float, float>(), "activation"_a, "alpha"_a = 0.f, "limit"_a = 0.f);

  nb::class_<Plan>(module, "Plan");

  nb::class_<Report>(module, "Report")
      .def_prop_ro("rows", [](const Report& report) { return report.attention.rows; })
      .def_prop_ro("kv_lens", [](const Report& report) { return report.attention.kv_lens; })
      .def_ro("state_lens", &Report::state_lens)
      .def_prop_ro("layers", layers_of);

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Context>, float>())
      .def("new_matrix", &Program::new_matrix)
      .def(
          "borrow_matrix",
          [](Program& own, const Program& lender, size_t matrix) {
            return own.borrow_matrix(lender, matrix);
          },
          nb::keep_alive<1, 2>())
      .def(
          "borrow_caches", [](Program& own, const Program& lender) { own.borrow_caches(lender); },
          nb::keep_alive<1, 2>())
      .def("pack_floats", fill_with_floats, "matrix"_a, "first"_a, "weights"_a.noconvert(), WithoutGil())
      .def("pack_ggml", fill_with_ggml, "matrix"_a, "first"_a, "type"_a, "blocks"_a.noconvert(), WithoutGil())
      .def("pack_codes", fill_with_codes, "matrix"_a, "first"_a, "codes"_a.noconvert(),
           "scales"_a.noconvert(), "zeros"_a.noconvert().none(), WithoutGil())
      .def("decode", decode_into, "matrix"_a, "output"_a, "row"_a.noconvert())
      .def("matrix_bytes",
           [](const Program& program, size_t matrix) { return bytes_of(program.matrix_at(matrix)); })
      .def("weight_bytes", &Program::weight_bytes)
      .def("new_rope", &Program::new_rope)
      .def("embed", &Program::embed)
      .def("join_embedding", &Program::join_embedding)
      .def("add_norm", &Program::add_norm)
      .def("norm", &Program::norm)
      .def("head_norm", &Program::head_norm)
      .def("bias", &Program::bias)
      .def("scale", &Program::scale, "factor"_a, "with_residual"_a = false)
      .def("gate", &Program::gate)
      .def("save", &Program::save)
      .def("split", &Program::split)
      .def("restore", &Program::restore)
      .def("add", &Program::add)
      .def("multiply", &Program::multiply)
      .def("tap", &Program::tap, "buffer"_a.none())
      .def("linear", &Program::linear)
      .def("cheap_head", &Program::cheap_head, WithoutGil())
      .def("attend", &Program::attend, "cache"_a, "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a,
           "window"_a.none(), "soft_cap"_a.none(), "causal"_a, "rope"_a.none(), "sinks"_a, "writes"_a)
      .def("append_kv", &Program::append_kv, "cache"_a, "kv_heads"_a, "head_dim"_a, "window"_a.none(),
           "rope"_a.none())
      .def("start_block", &Program::start_block)
      .def("convolve_block", &Program::convolve_block)
      .def("convolve", &Program::convolve)
      .def("delta_rule", &Program::delta_rule)
      .def("mixture", &Program::mixture, "router"_a, "experts"_a, "first"_a, "top_k"_a, "normalized"_a,
           "gate"_a, "router_input"_a.none(), "router_bias"_a, "expert_scales"_a)
      .def("gather", &Program::gather)
      .def("keep_logit_rows", &Program::keep_logit_rows)
      .def("take_states", &Program::take_states, "width"_a, "projection"_a.none(), "norms"_a, "eps"_a)
      .def("allocate", &Program::allocate, WithoutGil())
      .def("move", move_slots, "sources"_a, "destinations"_a, "windows"_a, WithoutGil())
      .def("commit", commit, "slots"_a, "paths"_a, "lengths"_a, WithoutGil())
      .def("copy_states", &Program::copy_states, WithoutGil())
      .def("plan", plan, "rows"_a, "kv_lens"_a, "pages"_a, "tree_starts"_a.none(), "state_slots"_a,
           "frozen_at"_a, "positions"_a.none(), WithoutGil())
      .def("run", run, "plan"_a, "tokens"_a, "mask"_a.none(), "logit_rows"_a, "logits"_a.noconvert(),
           "features"_a.noconvert() = nb::none(), "states"_a = nb::none(), "states_are_features"_a = false,
           "exchange"_a.none() = nb::none(), "gather"_a.none() = nb::none(), WithoutGil())
      .def("run_experts", run_experts, "mixture"_a, "x"_a, "experts"_a, "outputs"_a.noconvert(),
           WithoutGil());
}

}  // namespace
}  // namespace specphase

NB_MODULE(_native, module) { specphase::define(module); }
