#include "tools/report/page.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "src/base/log.hpp"
#include "tools/report/json.hpp"
#include "tools/report/text.hpp"

namespace regroup::report {
namespace {

constexpr std::size_t most_listed = 500;

std::string tile(std::string_view name, std::string_view value, std::string_view remark) {
  return fmt::format("<div class=card><small>{}</small><b>{}</b><small>{}</small></div>\n", name,
                     value, remark);
}

std::string make_tiles(const History& history) {
  std::int64_t redone = 0;
  std::int64_t recovered = 0;
  Seconds longest = 0;
  Seconds total = 0;
  for (const Incident& incident : history.incidents) {
    redone += incident.steps_redone;
    recovered += incident.outcome == "recovered" ? 1 : 0;
    total += incident.duration();
    longest = std::max(longest, incident.duration());
  }
  const StepRun last = history.progress.empty() ? StepRun{} : history.progress.back();
  int fewest = last.world;
  for (const StepRun& run : history.progress) fewest = std::min(fewest, run.world);

  return "<div class=tiles>\n" +
         tile("Goodput", history.goodput ? fmt::format("{:.1f}%", 100 * *history.goodput) : "–",
              "of the time went into kept steps") +
         tile("Last step", with_commas(last.last_step), count_of(redone, "step") + " redone") +
         tile("Incidents", with_commas(std::ssize(history.incidents)),
              with_commas(recovered) + " recovered from") +
         tile("Time in incidents", format_seconds(total),
              "the longest " + format_seconds(longest)) +
         tile("Ranks at the end", with_commas(last.world),
              "never fewer than " + with_commas(fewest)) +
         "</div>\n";
}

std::string make_phases(const Incident& incident) {
  std::string bar;
  std::string legend;
  for (const auto& [name, seconds] : incident.phases) {
    const double share = seconds / std::max(incident.duration(), 1e-9);
    bar += fmt::format("<i class={} style=\"flex:{:.2f}\"></i>", name, 100 * share);
    legend += fmt::format("<span><i class={0}></i>{0} {1}</span>", name, format_seconds(seconds));
  }
  return bar.empty()
             ? ""
             : fmt::format("<div class=phases>{}</div><div class=legend>{}</div>\n", bar, legend);
}

std::string make_card(const Incident& incident, std::size_t number) {
  std::string card = fmt::format(
      "<article class=card id=incident-{0}><h3><span class=pin>{0}</span>{1} <small>at {2}</small>"
      "</h3>\n<dl>\n",
      number, html(headline(incident)), format_seconds(incident.time));
  for (const auto& [label, text] : details_of(incident)) {
    card += fmt::format("<dt>{}</dt><dd>{}</dd>\n", label, html(text));
  }
  card += "</dl>\n" + make_phases(incident);
  for (const Culprit& culprit : incident.culprits) {
    if (culprit.stack.empty()) continue;
    card += fmt::format("<details><summary>Stack of rank {}</summary><pre>{}</pre></details>\n",
                        culprit.fault.rank, html(culprit.stack));
  }
  return card + "</article>\n";
}

/// `make(item, number)` gives an item's HTML.
template <class Item>
std::string make_list(const char* title, const char* style, const std::vector<Item>& items,
                      auto make) {
  if (items.empty()) return {};
  std::string list = fmt::format("<h2>{}</h2>\n<div class={}>\n", title, style);
  for (std::size_t i = 0; i < std::min(items.size(), most_listed); ++i)
    list += make(items[i], i + 1);
  if (items.size() > most_listed) {
    list +=
        fmt::format("<p class=soft>… and {} more, which <code>regroup explain</code> lists.</p>\n",
                    items.size() - most_listed);
  }
  return list + "</div>\n";
}

}  // namespace

std::string html(std::string_view text) {
  std::string escaped;
  for (const char c : valid_utf8(text)) {
    switch (c) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      case '\'': escaped += "&#39;"; break;
      case '\n': escaped += "&#10;"; break;
      case '\t': escaped += c; break;
      default: escaped += log::printable({&c, 1});
    }
  }
  return escaped;
}

std::string make_page(const History& history) {
  const auto make_change = [](const Change& change, std::size_t) {
    return fmt::format("<p><small>{}</small> {}</p>\n", format_seconds(change.time),
                       html(change.text));
  };
  const auto make_flaw = [](const std::string& flaw, std::size_t) {
    return "<p>" + html(flaw) + "</p>\n";
  };
  const std::string date = format_date(history, 0);
  const std::string subtitle =
      history.records.empty()
          ? "No member has joined."
          : fmt::format("{} {} UTC · {} · {} · {}", date.substr(0, 10), date.substr(11, 8),
                        format_seconds(history.duration),
                        count_of(std::ssize(history.records), "member"), html(outcome_of(history)));
  return fmt::format(
      R"(<!DOCTYPE html>
<html lang=en>
<head>
<meta charset=utf-8>
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<meta name=viewport content="width=device-width, initial-scale=1">
<title>Regroup: {0}</title>
<style>{1}</style>
</head>
<body>
<h1><span>Regroup /</span> {0}</h1>
<p class=soft>{2}</p>
{3}{4}{5}{6}{7}<footer>To zoom in on single steps and operations, open the output of
<code>regroup trace</code> in Perfetto.</footer>
</body>
</html>
)",
      html(history.name), page_style, subtitle, make_tiles(history), make_timeline(history),
      make_list("Incidents", "incidents", history.incidents, make_card),
      make_list("Other changes", "card", history.changes, make_change),
      make_list("Not in this report", "card", history.flaws, make_flaw));
}

}  // namespace regroup::report
