#include "tools/launcher/worker_logs.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/base/user_key.hpp"

namespace regroup::tools {

StreamChoice StreamChoice::parse(std::string_view text) {
  const auto mask = [](std::string_view digits) {
    return static_cast<int>(parse_integer(digits, 0, 3));
  };
  if (text.find(':') == std::string_view::npos) return {mask(text)};
  StreamChoice choice;
  for (const std::string_view entry : split(text, ',')) {
    const std::size_t colon = entry.find(':');
    require(colon != std::string_view::npos, "{} is not LOCAL_RANK:N", quote(entry));
    const auto local_rank =
        static_cast<int>(parse_integer(entry.substr(0, colon), 0, max_ranks - 1));
    choice.by_rank[local_rank] = mask(entry.substr(colon + 1));
  }
  return choice;
}

bool StreamChoice::has(int local_rank, int stream) const {
  const auto found = by_rank.find(local_rank);
  return ((found == by_rank.end() ? of_all : found->second) & stream) != 0;
}

WorkerLogs::WorkerLogs(Settings settings, std::string run_id) : settings_(std::move(settings)) {
  const bool is_named = !settings_.folder.empty();
  if (!is_named && settings_.redirects.empty() && settings_.tee.empty()) return;
  std::ranges::replace(run_id, '/', '_');
  run_folder_ =
      std::filesystem::absolute(is_named ? settings_.folder : private_temporary_folder() / "logs") /
      fmt::format("{}_{}", run_id, random_key().substr(0, 8));
  std::error_code error;
  std::filesystem::create_directories(run_folder_, error);
  require(!error, "cannot make the log folder {}: {}", quote(run_folder_.string()),
          error.message());
  if (!is_named) log::info("the workers' logs are in {}", run_folder_.string());
}

std::filesystem::path WorkerLogs::folder_of(int local_rank, int attempt) const {
  if (run_folder_.empty()) return {};
  std::filesystem::path folder = run_folder_ / fmt::format("attempt_{}/{}", attempt, local_rank);
  std::filesystem::create_directories(folder);
  return folder;
}

OutputRelay::Route WorkerLogs::route(int local_rank, int attempt, int stream) const {
  const bool tees = settings_.tee.has(local_rank, stream);
  const bool redirects = settings_.redirects.has(local_rank, stream);
  const bool is_shown =
      settings_.console_ranks.empty() || settings_.console_ranks.contains(local_rank);
  OutputRelay::Route route{is_shown && (tees || !redirects) ? stream : -1};
  if (!tees && !redirects) return route;
  const auto path =
      folder_of(local_rank, attempt) / (stream == STDOUT_FILENO ? "stdout.log" : "stderr.log");
  route.file = Fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!route.file) throw_errno("cannot open " + quote(path.string()));
  return route;
}

}  // namespace regroup::tools
