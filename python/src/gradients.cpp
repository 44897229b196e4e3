#include "bindings.hpp"

namespace regroup::python {

void bind_gradients(nb::module_& /*module*/) {}

}  // namespace regroup::python
