#include "tools/job_selection.hpp"

#include "recovery/control/client.hpp"
#include "tools/launcher/run_folder.hpp"

namespace regroup::tools {

Options read_selection(const JobSelection& selection) {
  if (!selection.run_dir.empty()) {
    Options options;
    options.run_dir = selection.run_dir;
    return options;
  }
  export_variables(selection.variables);
  return Options::from_environment();
}

bool names_a_job(const Options& options) {
  return !options.run_dir.empty() || !options.coordinator.empty() || !options.rendezvous.empty();
}

Options locate(const Options& named) {
  if (named.run_dir.empty()) return named;
  Contact contact = RunFolder::read(named.run_dir);
  return {.coordinator = std::move(contact.coordinator), .job_key = std::move(contact.job_key)};
}

trace::Status query_status(const Options& located) {
  const protocol::Answer answer = send_command(located, {.verb = protocol::Command::Verb::status});
  if (!answer.granted) throw std::runtime_error(answer.text);
  try {
    return trace::parse_status(answer.text);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("cannot read the job's status: ") + error.what());
  }
}

}  // namespace regroup::tools
