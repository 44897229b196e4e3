#include "tools/chaos/footprint.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>

namespace regroup::tools::chaos {
namespace {

std::string footprint_of(int pid) {
  const std::filesystem::path process = fmt::format("/proc/{}", pid);
  long own_kib = 0;
  long shared_kib = 0;
  long threads = 0;
  std::ifstream status(process / "status");
  for (std::string key; status >> key;) {
    if (key == "RssAnon:") status >> own_kib;
    if (key == "RssShmem:") status >> shared_kib;
    if (key == "Threads:") status >> threads;
  }
  std::error_code gone;
  const auto descriptors =
      std::distance(std::filesystem::directory_iterator(process / "fd", gone), {});
  std::ifstream maps(process / "maps");
  const auto mappings = std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  return fmt::format(
      R"({{"private_kib": {}, "shared_kib": {}, "descriptors": {}, "threads": {}, "mappings": {}}})",
      own_kib, shared_kib, descriptors, threads, mappings);
}

}  // namespace

void record_footprints(const std::filesystem::path& file, std::int64_t recoveries, int survivor) {
  const std::string line =
      fmt::format(R"({{"recoveries": {}, "survivor": {}, "launcher": {}}})", recoveries,
                  footprint_of(survivor), footprint_of(::getpid()));
  std::ofstream(file, std::ios::app) << line << '\n';
}

}  // namespace regroup::tools::chaos
