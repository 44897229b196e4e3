#pragma once

#include <string>
#include <vector>

namespace regroup {

/// A shared library that is loaded at run time and stays loaded. Any thread.
class SharedLibrary {
 public:
  /// Loads the file that the environment variable `variable` names. If that is unset, takes the
  /// first of `files` that the process has already loaded, or else the first that loads.
  /// `title` names the library in messages. Throws UsageError, listing what it tried.
  SharedLibrary(const char* title, const char* variable, std::vector<std::string> files);

  /// Throws UsageError if there is no such symbol.
  template <class Function>
  void resolve(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(find(name));
  }

 private:
  void* find(const char* name) const;

  const char* title_;
  void* handle_ = nullptr;
};

}  // namespace regroup
