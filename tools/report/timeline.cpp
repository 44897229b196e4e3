// However long a run was, its timeline has no more shapes than a screen has pixels for.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "tools/report/page.hpp"
#include "tools/report/text.hpp"

namespace regroup::report {
namespace {

using Kind = Segment::Kind;

constexpr int columns = 1000;
constexpr int sample_bins = 500;
constexpr int rate_bins = 120;
constexpr std::size_t most_members = 256;
constexpr std::size_t most_charts = 64;
/// A series with fewer points than this shows a dot for each.
constexpr std::size_t fewest_without_dots = 40;

constexpr std::array<const char*, 5> kind_styles{"steps", "discarded", "recovery", "standby",
                                                 "marked"};

/// The values that a chart spans.
struct Scale {
  double low = 0;
  double high = 0;

  /// The vertical position, from 0 at the top to 100. The values are halved so that no difference
  /// overflows.
  double y(double value) const {
    return high > low ? 100 * std::clamp((high / 2 - value / 2) / (high / 2 - low / 2), 0.0, 1.0)
                      : 50;
  }
};

std::string format_value(double value) {
  const bool is_count = std::fabs(value) >= 100 && std::fabs(value) < 1e7;
  return is_count ? with_commas(std::llround(value)) : fmt::format("{:.3g}", value);
}

std::string chart(const char* style, std::string_view name, std::string_view remark, Scale scale,
                  std::string_view paths) {
  return fmt::format(
      "<div class=\"row chart {0}\"><div class=label title=\"{1}\">{1}<small>{2}</small></div>"
      "<div class=plot><small class=top>{3}</small><small class=bottom>{4}</small>"
      "<svg viewBox=\"0 0 {5} 100\" preserveAspectRatio=none role=img aria-label=\"{1}\">{6}</svg>"
      "</div></div>\n",
      style, html(name), remark, format_value(scale.high), format_value(scale.low), columns, paths);
}

std::string path(const char* style, const std::string& points) {
  return points.empty() ? "" : fmt::format("<path class={} d=\"{}\"></path>", style, points);
}

/// A round number of seconds, minutes or hours that divides `duration` into at most ten.
Seconds tick_interval(Seconds duration) {
  for (const Seconds interval : {30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200}) {
    if (duration > 200 && duration <= 10 * interval) return interval;
  }
  const Seconds unit = duration > 200 ? 86400 : 1;
  const double power = std::pow(10, std::floor(std::log10(duration / unit / 10)));
  for (const double factor : {1, 2, 5}) {
    if (duration <= 10 * factor * power * unit) return factor * power * unit;
  }
  return 10 * power * unit;
}

/// Draws a history as HTML and SVG: the charts, a row for each member, and the time axis.
class Timeline {
 public:
  explicit Timeline(const History& history)
      : history_(history), duration_(std::max(history.duration, 1e-3)) {
    for (std::size_t i = 0; i < history.incidents.size(); ++i) {
      for (const Culprit& culprit : history.incidents[i].culprits) {
        faults_.emplace(culprit.record, std::pair(i + 1, &culprit));
      }
    }
  }

  std::string make() const {
    std::string rows;
    std::size_t charts = 0;
    for (const auto& [name, samples] : history_.scalars) {
      if (charts++ < most_charts) rows += scalar_chart(name, samples);
    }
    if (!history_.progress.empty()) rows += rate_chart() + world_chart();
    const auto [pins, rules] = pins_and_rules();
    return fmt::format(
        "<section class=\"card scroll\"><div class=timeline>\n"
        "<div class=\"row pins\"><div></div><div class=plot>{}</div></div>\n{}{}{}"
        "<div class=rules>{}</div></div>\n"
        "<div class=legend><span><i class=steps></i>committed steps</span>"
        "<span><i class=discarded></i>discarded step</span><span><i "
        "class=recovery></i>recovery</span>"
        "<span><i class=standby></i>standing by</span><span><i class=marked></i>marked phase</span>"
        "<span><b>×</b> culprit</span></div></section>\n",
        pins, rows, member_rows(), axis(), rules);
  }

 private:
  double share(Seconds time) const { return std::clamp(time / duration_, 0.0, 1.0); }
  int bin(Seconds time, int bins) const { return static_cast<int>(share(time) * bins); }
  std::string left(Seconds time) const { return fmt::format("left:{:.2f}%", 100 * share(time)); }

  std::string point(char command, Seconds time, double y) const {
    return fmt::format("{}{:.1f} {:.1f}", command, columns * share(time), y);
  }

  std::pair<std::string, std::string> pins_and_rules() const {
    std::string pins;
    std::string rules;
    int last = -1;
    for (std::size_t i = 0; i < history_.incidents.size(); ++i) {
      const Incident& incident = history_.incidents[i];
      if (std::exchange(last, bin(incident.time, columns)) == bin(incident.time, columns)) continue;
      pins += fmt::format("<a class=pin href=#incident-{0} style=\"{1}\" title=\"{2}\">{0}</a>",
                          i + 1, left(incident.time), html(headline(incident)));
      rules += fmt::format("<i style=\"{}\"></i>", left(incident.time));
    }
    return {pins, rules};
  }

  /// A line for the mean, in a band from the least to the greatest.
  std::string scalar_chart(const std::string& name, const std::vector<Sample>& samples) const {
    std::map<int, Sample> bins;
    trace::Summary all;
    std::optional<double> last;
    for (const Sample& sample : samples) {
      bins.try_emplace(bin(sample.time, sample_bins), Sample{sample.time})
          .first->second.summary.add(sample.summary);
      all.add(sample.summary);
      if (sample.summary.count > 0) last = sample.summary.mean;
    }
    const Scale scale{all.min, all.max};
    std::string line;
    std::string band;
    std::string band_back;
    std::string dots;
    std::string bad;
    for (const auto& [index, sample] : bins) {
      const auto& [time, step, summary] = sample;
      if (summary.non_finite > 0) bad += point('M', time, 0) + "h0";
      if (summary.count == 0) continue;
      line += point(line.empty() ? 'M' : 'L', time, scale.y(summary.mean));
      band += point(band.empty() ? 'M' : 'L', time, scale.y(summary.max));
      band_back.insert(0, point('L', time, scale.y(summary.min)));
      if (bins.size() < fewest_without_dots) dots += point('M', time, scale.y(summary.mean)) + "h0";
    }
    std::string remark = last ? "last " + format_value(*last) : "";
    if (all.non_finite > 0) remark += fmt::format("<br>{} not finite", with_commas(all.non_finite));
    return chart("", name, remark, scale,
                 path("band", band + band_back) + path("line", line) + path("dots", dots) +
                     path("bad", bad));
  }

  std::string rate_chart() const {
    const Seconds width = duration_ / rate_bins;
    std::array<double, rate_bins + 1> rates{};
    for (const StepRun& run : history_.progress) {
      for (int i = bin(run.begin, rate_bins); i <= bin(run.end, rate_bins); ++i) {
        const Seconds overlap = std::min(run.end, (i + 1) * width) - std::max(run.begin, i * width);
        if (overlap > 0) rates[i] += run.steps() * overlap / (run.end - run.begin) / width;
      }
    }
    const Scale scale{0, std::ranges::max(rates)};
    std::string outline = "M0 100";
    for (int i = 0; i < rate_bins; ++i) {
      outline += point('L', (i + 0.5) * width, scale.y(rates[i]));
    }
    return chart("low", "steps a second", "", scale,
                 path("band", outline + "V100") + path("line", outline));
  }

  std::string world_chart() const {
    const Scale scale{0, 1.0 * std::ranges::max(history_.progress, {}, &StepRun::world).world};
    std::string outline = point('M', history_.progress.front().begin, 100);
    int world = 0;
    for (const StepRun& run : history_.progress) {
      if (std::exchange(world, run.world) == run.world) continue;
      outline += fmt::format("H{:.1f}V{:.1f}", columns * share(run.begin), scale.y(run.world));
    }
    outline += fmt::format("H{:.1f}V100", columns * share(history_.progress.back().end));
    return chart("low", "ranks", "", scale, path("band", outline) + path("line", outline));
  }

  /// Joins the steps of a generation, the phases of a recovery, and what lies within a pixel.
  std::vector<Segment> blocks_of(const MemberRecord& record) const {
    std::vector<Segment> segments = record.segments;
    std::ranges::stable_sort(segments, {}, &Segment::kind);
    std::vector<Segment> blocks;
    for (Segment& next : segments) {
      Segment* last = blocks.empty() || blocks.back().kind != next.kind ? nullptr : &blocks.back();
      const bool joins = last != nullptr &&
                         (next.kind == Kind::steps ? last->generation == next.generation
                                                   : next.begin - last->end < duration_ / columns);
      if (!joins) {
        blocks.push_back(std::move(next));
        continue;
      }
      last->end = std::max(last->end, next.end);
      last->last_step = next.last_step;
      if (last->name.find(next.name) == std::string::npos && last->name.size() < 200) {
        last->name += ", " + next.name;
      }
    }
    return blocks;
  }

  std::string block(const char* style, Seconds begin, Seconds end, std::string_view title,
                    std::string_view text) const {
    return fmt::format("<div class={} style=\"{};width:{:.2f}%\" title=\"{}\">{}</div>", style,
                       left(begin), 100 * (share(end) - share(begin)), html(title), text);
  }

  std::string member_row(const MemberRecord& record) const {
    std::string plot = block("life", record.begin, record.end, location_of(record.identity), "");
    for (const Segment& each : blocks_of(record)) {
      const bool has_room = each.kind == Kind::steps && each.end - each.begin > duration_ / 16;
      plot += block(kind_styles.at(static_cast<std::size_t>(each.kind)), each.begin, each.end,
                    fmt::format("{} ({}, generation {})", title_of(each),
                                format_seconds(each.end - each.begin), each.generation),
                    has_room ? fmt::format("rank {}", each.rank) : "");
    }
    for (auto [fault, end] = faults_.equal_range(&record); fault != end; ++fault) {
      const auto [number, culprit] = fault->second;
      plot += fmt::format("<a class=fault href=#incident-{} style=\"{}\" title=\"{}\">×</a>",
                          number, left(culprit->time), html(culprit->fault.evidence));
    }
    return fmt::format(
        "<div class=\"row lane\"><div class=label title=\"{}\">{} <small>{}</small></div>"
        "<div class=plot>{}</div></div>\n",
        html(ranks_of(record) + ", " + location_of(record.identity)), name_of(history_, record),
        html(record.identity.host), plot);
  }

  /// If there are too many members to show, culprits are preferred.
  std::string member_rows() const {
    std::set<const MemberRecord*> shown;
    for (const bool culprits_only : {true, false}) {
      for (const MemberRecord& record : history_.records) {
        if (shown.size() < most_members && (!culprits_only || faults_.contains(&record)))
          shown.insert(&record);
      }
    }
    std::string rows;
    for (const MemberRecord* record : shown) rows += member_row(*record);
    if (shown.size() == history_.records.size()) return rows;
    return rows + fmt::format("<p class=soft>… and {} more members.</p>\n",
                              history_.records.size() - shown.size());
  }

  /// The last step that had been committed by that time.
  std::int64_t step_at(Seconds time) const {
    std::int64_t step = 0;
    for (const StepRun& run : history_.progress) {
      if (run.begin > time) break;
      const double done = run.end > time ? (time - run.begin) / (run.end - run.begin) : 1;
      step = run.first_step - 1 + static_cast<std::int64_t>(done * run.steps());
    }
    return step;
  }

  std::string axis() const {
    std::string ticks;
    const Seconds interval = tick_interval(duration_);
    for (int i = 0; i * interval <= duration_; ++i) {
      const std::int64_t step = step_at(i * interval);
      ticks += fmt::format("<span style=\"{}\">{}<br>{}</span>", left(i * interval),
                           format_seconds(i * interval), step > 0 ? with_commas(step) : "");
    }
    return "<div class=\"row axis\"><div class=label>time<br>step</div><div class=plot>" + ticks +
           "</div></div>\n";
  }

  const History& history_;
  const Seconds duration_;
  /// Each member's faults, with the numbers of their incidents.
  std::multimap<const MemberRecord*, std::pair<std::size_t, const Culprit*>> faults_;
};

}  // namespace

std::string make_timeline(const History& history) {
  return history.records.empty() ? "" : Timeline(history).make();
}

}  // namespace regroup::report
