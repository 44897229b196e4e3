// Whatever the kernel, a program's file or a process of this machine says, the reader returns.

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include "src/base/check.hpp"
#include "src/base/unix_socket.hpp"
#include "src/checkpoint/memory_server.hpp"
#include "src/health/liveness_lock.hpp"
#include "tests/fuzz/parsers.hpp"

// Their parsers have internal linkage.
#include "src/base/stopwatch.cpp"
#include "src/health/resources.cpp"
#include "src/health/stack.cpp"

namespace regroup::test {
namespace {

using Samples = std::vector<std::string>;

constexpr std::array kernel_files{"proc/thread-self/schedstat",
                                  "proc/meminfo",
                                  "proc/self/cgroup",
                                  "sys/fs/cgroup/job/memory.max",
                                  "sys/fs/cgroup/job/memory.current",
                                  "sys/fs/cgroup/job/memory.stat",
                                  "sys/fs/cgroup/memory/memory.limit_in_bytes",
                                  "sys/fs/cgroup/memory/memory.usage_in_bytes",
                                  "sys/fs/cgroup/memory/memory.stat"};

/// The contents of each of `kernel_files`, with bars between them.
void proc(std::string_view text) {
  for (const char* name : kernel_files) write_file(name, take(text, '|'));
  REGROUP_CHECK(time_in_queue(Fd(::open(kernel_files[0], O_RDONLY))) >= Duration());
  available_memory_under(".");
}

Samples sample_kernel_files() {
  const std::string sample =
      "10 20 3\n|MemTotal: 9 kB\nMemAvailable: 8 kB\n|4:memory:/a/b\n0::/job/task\n|"
      "4000\n|3000\n|anon 5\ninactive_file 100\n|5000\n|3000\n|total_inactive_file 7\n";
  proc(sample);
  REGROUP_CHECK(available_memory_under(".") == 1100);
  return {sample};
}

constexpr std::uintptr_t code_address = 0x1008;

void elf(std::string_view bytes) {
  write_file("./program", bytes);
  SymbolTable table("program");
  for (const std::uintptr_t address : {code_address, UINTPTR_MAX}) table.name_at(address);
}

Samples sample_programs() {
  struct Program {
    ElfW(Ehdr) header;
    std::array<ElfW(Shdr), 2> sections;
    ElfW(Sym) symbol;
    std::array<char, 8> names;
  };
  const Program program{{.e_shoff = offsetof(Program, sections), .e_shnum = 2},
                        {{{.sh_type = SHT_STRTAB, .sh_offset = offsetof(Program, names)},
                          {.sh_type = SHT_SYMTAB,
                           .sh_offset = offsetof(Program, symbol),
                           .sh_size = sizeof(ElfW(Sym))}}},
                        {.st_info = STT_FUNC, .st_value = code_address - 8, .st_size = 16},
                        {"train"}};
  const std::string sample(reinterpret_cast<const char*>(&program), sizeof program);
  elf(sample);
  REGROUP_CHECK(SymbolTable("program").name_at(code_address) == "train");
  return {sample};
}

/// The input is what follows the process id, so that no other process's file is opened.
void liveness(std::string_view text) {
  const auto view = LivenessLockView::open(fmt::format("{} {} {}", machine_id(), ::getpid(), text));
  if (view) static_cast<void>(view->is_released());
}

Samples sample_locks() {
  static const LivenessLock lock;
  return {lock.address().substr(fmt::format("{} {} ", machine_id(), ::getpid()).size())};
}

/// Each line is a worker's request to the launcher that holds its checkpoints in memory.
void memory_requests(std::string_view text) {
  checkpoint::MemoryServer server;
  for (int count = 0; count < 16 && !text.empty(); ++count) {
    const Fd file(::memfd_create("part", MFD_CLOEXEC));
    unix_socket::send(unix_socket::connect(server.name()), take(text, '\n'), &file);
  }
  server.stop();
  for (const std::string& name : server.storage().list("memory")) {
    server.storage().list("memory/" + name);
  }
}

Samples sample_requests() {
  return {
      "put memory/step-00000001.run-1.gen-0/member-1.0000000001.json\nping\nlist\n"
      "prune step-00000002.run-1.gen-0 1\n"};
}

}  // namespace

std::vector<Parser> system_parsers() {
  return {{"proc", proc, sample_kernel_files},
          {"elf", elf, sample_programs},
          {"liveness", liveness, sample_locks},
          {"memory-requests", memory_requests, sample_requests}};
}

}  // namespace regroup::test
