// Python's view of the kernels. named_call.h says how their arguments are passed.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "copy_mixture.h"
#include "cpu/kernels.h"
#include "fragments.h"
#include "named_call.h"
#ifdef FAITHSUM_WITH_CUDA
#include "cuda/build_info.h"
#endif

namespace nb = nanobind;
using namespace faithsum::cpu;

namespace faithsum::engine {
void define_bindings(nb::module_& module);
}

namespace {

template <class Set, class Args, class... Fields>
void define(nb::class_<Set>& kernels, const char* name, void (*Set::*kernel)(Launch, const Args&), Fields... fields) {
  auto bind = [kernel](const Set& self, int dtype, uintptr_t threads, const Args& args) {
    return [run = self.*kernel, launch = Launch{DType(dtype), int(threads)}, args] { run(launch, args); };
  };
  faithsum::define_call<const Set&>(kernels, name, bind, fields...);
}

void define_kernels(nb::class_<Kernels>& kernels) {
  {
    using Args = PackArgs;
    define(kernels, "pack", &Kernels::pack, FIELD(weight), FIELD(packed), FIELD(outputs), FIELD(inputs));
  }
  {
    using Args = LinearArgs;
    define(kernels, "linear", &Kernels::linear, FIELD(x), FIELD(packed), FIELD(bias), FIELD(out), FIELD(rows),
        FIELD(outputs), FIELD(inputs), FIELD(float_out));
  }
  {
    using Args = NormArgs;
    define(kernels, "add_norm", &Kernels::add_norm, FIELD(residual), FIELD(update), FIELD(weight), FIELD(out),
        FIELD(rows), FIELD(width), FIELD(eps));
  }
  {
    using Args = LayerNormArgs;
    define(kernels, "add_layer_norm", &Kernels::add_layer_norm, FIELD(residual), FIELD(update), FIELD(weight),
        FIELD(bias), FIELD(out), FIELD(rows), FIELD(width), FIELD(eps));
  }
  {
    using Args = RotaryArgs;
    define(kernels, "rotate_and_store", &Kernels::rotate_and_store, FIELD(query), FIELD(key), FIELD(value),
        FIELD(query_stride), FIELD(key_stride), FIELD(value_stride), FIELD(cos), FIELD(sin), FIELD(query_norm),
        FIELD(key_norm), FIELD(slots), FIELD(out), FIELD(key_cache), FIELD(value_cache), FIELD(rows), FIELD(heads),
        FIELD(kv_heads), FIELD(dim), FIELD(capacity), FIELD(eps));
  }
  {
    using Args = GateArgs;
    define(kernels, "gated_silu", &Kernels::gated_silu, FIELD(gate), FIELD(up), FIELD(out), FIELD(rows), FIELD(width),
        FIELD(gate_stride), FIELD(up_stride));
    define(kernels, "gated_gelu", &Kernels::gated_gelu, FIELD(gate), FIELD(up), FIELD(out), FIELD(rows), FIELD(width),
        FIELD(gate_stride), FIELD(up_stride));
  }
  {
    using Args = AttentionArgs;
    define(kernels, "attention", &Kernels::attention, FIELD(query), FIELD(keys), FIELD(values), FIELD(out),
        FIELD(pieces), FIELD(spans), FIELD(entries), FIELD(row_table), FIELD(links), FIELD(sentences),
        FIELD(head_weights), FIELD(mass), FIELD(key_weights), FIELD(piece_count), FIELD(entry_count), FIELD(rows),
        FIELD(heads), FIELD(kv_heads), FIELD(dim), FIELD(capacity), FIELD(mass_width), FIELD(key_width), FIELD(window),
        FIELD(scale), FIELD(softcap), FIELD(position_bias), FIELD(bias_reach));
  }
  {
    using Args = PickArgs;
    define(kernels, "pick", &Kernels::pick, FIELD(logits), FIELD(pairs), FIELD(rules), FIELD(marks), FIELD(tokens),
        FIELD(scores), FIELD(rows), FIELD(vocabulary));
  }
  {
    using Args = DivergenceArgs;
    define(kernels, "divergence", &Kernels::divergence, FIELD(logits), FIELD(pairs), FIELD(out), FIELD(rows),
        FIELD(vocabulary), FIELD(from_mixture));
  }
}

void define_int8_kernels(nb::module_& module) {
  nb::class_<Int8Kernels> kernels(module, "Int8Kernels");
  kernels.def_ro("name", &Int8Kernels::name).def_ro("panel_width", &Int8Kernels::panel_width);
  kernels.def_ro("per_word", &Int8Kernels::per_word).def_ro("weight_offset", &Int8Kernels::weight_offset);
  {
    using Args = Int8LinearArgs;
    define(kernels, "linear", &Int8Kernels::linear, FIELD(x), FIELD(gate), FIELD(residual), FIELD(norm), FIELD(packed),
        FIELD(multipliers), FIELD(scales), FIELD(bias), FIELD(out), FIELD(rows), FIELD(outputs), FIELD(inputs),
        FIELD(stride), FIELD(eps), FIELD(float_out));
  }
  {
    using Args = MultiplierArgs;
    define(kernels, "choose_multipliers", &Int8Kernels::choose_multipliers, FIELD(weights), FIELD(multipliers), FIELD(groups));
  }
}

template <class Set> nb::list listed(const Set* const* sets) {
  nb::list found;
  for (; *sets; ++sets) found.append(nb::cast(**sets, nb::rv_policy::copy));
  return found;
}

template <class Where>
void define_copy(nb::module_& module, const char* name,
                 void (*run)(const faithsum::copy::Args&, faithsum::copy::DType, Where)) {
  using Args = faithsum::copy::Args;
  auto bind = [run](int dtype, uintptr_t where, const Args& args) {
    return [=] { run(args, faithsum::copy::DType(dtype), Where(where)); };
  };
  faithsum::define_call(module, name, bind, FIELD(logits), FIELD(attention), FIELD(gate), FIELD(indicator),
      FIELD(weights), FIELD(ids), FIELD(order), FIELD(grad_out), FIELD(out), FIELD(grad_copy), FIELD(grad_gate),
      FIELD(documents), FIELD(steps), FIELD(positions), FIELD(vocabulary), FIELD(probabilities));
}

}  // namespace

NB_MODULE(_C, module) {
  nb::set_leak_warnings(false);  // torch keeps modules alive past shutdown, and these objects with them
  nb::class_<faithsum::Call>(module, "Call")
      .def("run", [](const faithsum::Call& call) { call.run(); }, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Kernels> kernels(module, "Kernels");
  kernels.def_ro("name", &Kernels::name).def_ro("panel_width", &Kernels::panel_width).def_ro("tile_rows", &Kernels::tile_rows);
  define_kernels(kernels);

  define_int8_kernels(module);
  module.def("supported_kernels", [] { return listed(supported_kernels()); });
  module.def("supported_int8_kernels", [] { return listed(supported_int8_kernels()); });
  faithsum::engine::define_bindings(module);
#ifdef _OPENMP
  module.attr("has_openmp") = true;
#else
  module.attr("has_openmp") = false;
#endif
  module.def("fragment_lengths", faithsum::fragment_lengths);
  module.def("fragment_lengths_in_rest", faithsum::fragment_lengths_in_rest);
  define_copy(module, "copy_on_cpu", faithsum::copy::run_on_cpu);
#ifdef FAITHSUM_WITH_CUDA
  define_copy(module, "copy_on_cuda", faithsum::copy::run_on_cuda);
  module.attr("cuda_build") = faithsum::cuda::build_info();
#else
  module.attr("cuda_build") = nb::none();
#endif
}
