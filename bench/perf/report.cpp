#include "bench/perf/report.hpp"

#include <fmt/core.h>

#include <array>

namespace perf {
namespace {

constexpr const char* case_columns = "{:1}{:>12} {:>12} {:>9} {:>6} {:>5}";
constexpr const char* form_columns = " {:>10} {:>7} {:>7} {:>7}";

std::string form_cells(const Collective& collective, const Measurement& form) {
  const double algbw = static_cast<double>(form.bytes) / form.microseconds / 1e3;
  const double busbw = collective.bus_passes == 0
                           ? algbw
                           : algbw * collective.bus_passes * (form.ranks - 1) / form.ranks;
  const auto decimal = [](double value) { return fmt::format("{:.2f}", value); };
  return fmt::format(form_columns, decimal(form.microseconds), decimal(algbw), decimal(busbw),
                     form.wrong ? std::to_string(*form.wrong) : "N/A");
}

}  // namespace

std::string table_header(const Collective& collective, int ranks) {
  const std::string names = fmt::format(form_columns, "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format(form_columns, "(us)", "(GB/s)", "(GB/s)", "");
  const std::string title = fmt::format("{}, ranks: {}", collective.name, ranks);
  return fmt::format("# {:<47}{:^35}{:^35}\n", title, "out-of-place", "in-place") +
         fmt::format(case_columns, "#", "size", "count", "type", "redop", "root") + names + names +
         "\n" + fmt::format(case_columns, "#", "(B)", "(elements)", "", "", "") + units + units +
         "\n";
}

std::string table_line(const Case& test, const std::vector<Measurement>& forms) {
  const Collective& collective = *test.collective;
  const std::string absent = fmt::format(form_columns, "N/A", "N/A", "N/A", "N/A");
  std::array cells{absent, absent};
  for (const Measurement& form : forms) cells[form.in_place ? 1 : 0] = form_cells(collective, form);

  const Measurement& any = forms.front();
  return fmt::format(case_columns, "", any.bytes, any.count, to_string(test.type),
                     collective.reduces() ? to_string(test.op) : "none",
                     collective.has_root() ? any.root : -1) +
         cells[0] + cells[1] + "\n";
}

std::string json_line(const Case& test, const Measurement& measurement) {
  const Collective& collective = *test.collective;
  std::string line =
      fmt::format(R"({{"op": "{}", "ranks": {}, "bytes": {}, "us": {:.3f}, "wrong": {})",
                  collective.name, measurement.ranks, measurement.bytes, measurement.microseconds,
                  measurement.wrong ? std::to_string(*measurement.wrong) : "null");
  // Only what differs from the defaults.
  const Case usual;
  if (test.type != usual.type) line += fmt::format(R"(, "type": "{}")", to_string(test.type));
  if (collective.reduces() && test.op != usual.op) {
    line += fmt::format(R"(, "redop": "{}")", to_string(test.op));
  }
  if (collective.has_root() && measurement.root != usual.root) {
    line += fmt::format(R"(, "root": {})", measurement.root);
  }
  return line + "}\n";
}

}  // namespace perf
