#include "src/health/stack.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/core.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "src/base/posix.hpp"

namespace regroup {
namespace {

constexpr int most_frames = 64;
constexpr int handler_frames = 2;  // The signal handler, and the kernel's return trampoline.
constexpr std::size_t most_name_bytes = 300;

// The signal handler fills `frames` on `wanted_thread`, and then sets `depth` to their number.
std::array<void*, handler_frames + most_frames> frames;
std::atomic<int> wanted_thread = 0;
std::atomic<int> depth = -1;

void take_frames(int /*signal*/) {
  int self = kernel_thread_id();
  if (!wanted_thread.compare_exchange_strong(self, 0)) return;
  const int error = errno;
  depth = ::backtrace(frames.data(), static_cast<int>(frames.size()));
  errno = error;
}

/// Installs take_frames() on a real-time signal that has no handler. Returns that signal, or 0 if
/// there is none.
int claim_signal() {
  ::backtrace(frames.data(), 1);  // The first call loads the unwinder, which a handler may not do.
  for (int signal = SIGRTMAX; signal >= SIGRTMIN; --signal) {
    struct sigaction action {};
    if (::sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = take_frames;
    action.sa_flags = SA_RESTART;
    if (::sigaction(signal, &action, nullptr) == 0) return signal;
  }
  return 0;
}

/// The names of all functions in an ELF file. dladdr() knows only the functions that a file
/// exports.
class SymbolTable {
 public:
  explicit SymbolTable(const std::string& path)
      : file_(path, std::ios::binary | std::ios::ate),
        bytes_(std::max<std::streamoff>(file_.tellg(), 0)) {
    const std::vector header = read<ElfW(Ehdr)>(0, 1);
    if (header.empty()) return;
    const std::vector sections = read<ElfW(Shdr)>(header[0].e_shoff, header[0].e_shnum);
    for (const ElfW(Shdr) & section : sections) {
      if (section.sh_type != SHT_SYMTAB || section.sh_link >= sections.size()) continue;
      symbols_ = read<ElfW(Sym)>(section.sh_offset, section.sh_size / sizeof(ElfW(Sym)));
      names_ = sections[section.sh_link].sh_offset;
    }
  }

  /// The function that contains `address`. Empty if there is none, as in a stripped file.
  std::string name_at(std::uintptr_t address) {
    std::string name;
    for (const ElfW(Sym) & symbol : symbols_) {
      const bool is_function = ELF64_ST_TYPE(symbol.st_info) == STT_FUNC;
      if (!is_function || address - symbol.st_value >= symbol.st_size) continue;
      std::getline(file_.seekg(static_cast<std::streamoff>(names_ + symbol.st_name)), name, '\0');
      break;
    }
    return name;
  }

 private:
  template <class T>
  std::vector<T> read(std::uint64_t offset, std::size_t count) {
    constexpr std::size_t most_items = std::size_t{1} << 22;
    if (count > bytes_ / sizeof(T)) return {};
    std::vector<T> items(std::min(count, most_items));
    file_.seekg(static_cast<std::streamoff>(offset));
    file_.read(reinterpret_cast<char*>(items.data()), std::ssize(items) * sizeof(T));
    return file_ ? items : std::vector<T>();
  }

  std::ifstream file_;
  std::size_t bytes_;
  std::vector<ElfW(Sym)> symbols_;
  std::uint64_t names_ = 0;
};

std::string demangle(const std::string& name) {
  int status = 0;
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, &status), &std::free);
  std::string text = plain ? plain.get() : name;
  return text.size() > most_name_bytes ? text.substr(0, most_name_bytes) + "..." : text;
}

/// Describes a code address as in "train::load() (train+0x4f2a)". addr2line accepts that offset.
std::string describe(const char* address, std::map<std::string, SymbolTable>& tables) {
  Dl_info info{};
  link_map* module = nullptr;
  if (::dladdr1(address, &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP) == 0) {
    return fmt::format("{}", static_cast<const void*>(address));
  }
  const std::string path = module->l_name[0] != '\0' ? module->l_name : "/proc/self/exe";
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - module->l_addr;
  std::string name = tables.try_emplace(path, path).first->second.name_at(offset);
  if (name.empty()) name = info.dli_sname != nullptr ? info.dli_sname : "?";
  return fmt::format("{} ({}+{:#x})", demangle(name),
                     std::filesystem::path(info.dli_fname).filename().string(), offset);
}

std::string explain_no_answer(int thread_id) {
  std::string wait_channel;
  std::ifstream(fmt::format("/proc/self/task/{}/wchan", thread_id)) >> wait_channel;
  return fmt::format("the thread takes no signal{}\n",
                     wait_channel.size() > 1 ? "; the kernel has it in " + wait_channel : "");
}

}  // namespace

std::string stack_of(int thread_id, Duration timeout) {
  static std::mutex mutex;  // Lets one caller at a time use the handler's variables.
  const std::lock_guard lock(mutex);
  static const int signal = claim_signal();
  depth = -1;
  wanted_thread = thread_id;
  if (signal == 0 || ::syscall(SYS_tgkill, ::getpid(), thread_id, signal) != 0)
    return explain_no_answer(thread_id);
  for (const auto deadline = std::chrono::steady_clock::now() + timeout; depth < 0;) {
    if (std::chrono::steady_clock::now() > deadline) {
      wanted_thread = 0;
      return explain_no_answer(thread_id);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  std::map<std::string, SymbolTable> tables;
  std::string text;
  for (int i = handler_frames; i < depth; ++i) {
    // A return address may lie just past the end of its function, so this steps back into the call.
    const char* address = static_cast<const char*>(frames[i]) - (i > handler_frames ? 1 : 0);
    text += fmt::format("#{} {}\n", i - handler_frames, describe(address, tables));
  }
  return text;
}

}  // namespace regroup
