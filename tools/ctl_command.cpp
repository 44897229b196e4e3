#include "tools/ctl_command.hpp"

#include <fmt/core.h>

#include "recovery/control/client.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"

namespace regroup::tools {

int run(const CtlArguments& arguments) {
  const Options named = read_selection(arguments.job);
  require(names_a_job(named), "name the job by its run folder, --coordinator or --rendezvous");
  const protocol::Answer answer = send_command(locate(named), arguments.command);
  if (!answer.granted) throw std::runtime_error(answer.text);
  fmt::print("{}\n", log::printable(answer.text));
  return 0;
}

}  // namespace regroup::tools
