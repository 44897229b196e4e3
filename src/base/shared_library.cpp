#include "src/base/shared_library.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "src/base/check.hpp"

namespace regroup {

SharedLibrary::SharedLibrary(const char* title, const char* variable,
                             std::vector<std::string> files)
    : title_(title) {
  // A library that the user has named is the only candidate. A fallback would hide a wrong path.
  const char* chosen = std::getenv(variable);
  if (chosen != nullptr && *chosen != '\0') files = {chosen};

  // Prefer a copy that is already loaded. A second copy would be bound to the first copy's
  // dependencies, which may be of another version.
  for (const std::string& file : files) {
    handle_ = ::dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (handle_ != nullptr) return;
  }
  std::string errors;
  for (const std::string& file : files) {
    handle_ = ::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    errors += fmt::format("{}; ", ::dlerror());
  }
  throw UsageError(
      fmt::format("cannot load {}: {}install it, or set {} to its path", title, errors, variable));
}

void* SharedLibrary::find(const char* name) const {
  void* symbol = ::dlsym(handle_, name);
  require(symbol != nullptr, "cannot load {}: the library is too old to have {}", title_, name);
  return symbol;
}

}  // namespace regroup
