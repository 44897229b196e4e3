#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "regroup/logging.hpp"
#include "src/base/log.hpp"
#include "src/trace/clock.hpp"
#include "src/trace/format.hpp"
#include "src/trace/journal.hpp"
#include "src/trace/journal_writer.hpp"
#include "src/trace/status.hpp"
#include "src/trace/step_tally.hpp"
#include "tests/chaos/process.hpp"

static std::atomic<bool> disk_stalls = false;
// False while a sanitizer makes its folders, before static initialisation has run.
static const bool has_started = ::getpid() != 0;

/// Stands in for a file system that does not answer.
extern "C" [[gnu::visibility("default"), gnu::no_sanitize("address", "thread")]] int mkdir(
    const char* path, mode_t mode) noexcept {
  if (has_started) disk_stalls.wait(true);
  return ::mkdirat(AT_FDCWD, path, mode);
}

namespace regroup::trace {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using chaos::Folder;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Outcome = FlightRecorder::Outcome;

Flight flight_in(const std::string& bytes) { return parse_flight(std::as_bytes(std::span(bytes))); }

std::string contents(const Folder& folder, std::string_view suffix) {
  for (const fs::path& path : fs::directory_iterator(folder.path() / folder_name)) {
    if (path.extension() == suffix) return chaos::read_file(path);
  }
  return {};
}

template <class Kind>
std::vector<Kind> events_in(const Folder& folder) {
  std::istringstream lines(contents(folder, journal_suffix));
  std::string line;
  std::getline(lines, line);
  EXPECT_EQ(parse_preamble(line).pid, ::getpid());
  std::vector<Kind> found;
  while (std::getline(lines, line)) {
    const Stamped stamped = parse_event(line).value();
    if (const auto* event = std::get_if<Kind>(&stamped.event)) found.push_back(*event);
  }
  return found;
}

TEST(FlightRecorder, KeepsTheLatestOperationsInOrderAndOnTheMonotonicClock) {
  FlightRecorder ring;
  ring.set_generation(3);
  ring.set_step(7);
  const auto overtaken = ring.begin({"recv", "pp"});
  for (std::uint64_t i = 0; i < 3 * FlightRecorder::capacity; ++i) {
    ring.end(ring.begin({"all_reduce", "dp", i, 8}), Outcome::done);
  }
  const Duration before = now();
  ring.begin({"broadcast", std::string(100, 'g'), 5, 64, 2});
  const Duration after = now();
  ring.end(overtaken, Outcome::failed);
  ring.mark_time();

  const Flight flight = parse_flight(ring.bytes());
  ASSERT_EQ(flight.operations.size(), FlightRecorder::capacity);
  for (std::size_t i = 0; i + 1 < flight.operations.size(); ++i) {
    ASSERT_EQ(flight.operations[i].sequence, 2 * FlightRecorder::capacity + 1 + i);
    ASSERT_EQ(flight.operations[i].outcome, Outcome::done);
  }
  const Flight::Operation& last = flight.operations.back();
  EXPECT_EQ(std::tie(last.operation, last.group, last.bytes, last.peer, last.generation, last.step),
            std::tuple("broadcast", std::string(32, 'g'), 64u, 2, 3u, 7));
  EXPECT_EQ(last.outcome, Outcome::pending);
  EXPECT_FALSE(last.ended);
  EXPECT_GT(last.began, before - 100us);
  EXPECT_LT(last.began, after + 100us);
}

TEST(FlightRecorder, TakesOperationsFromManyThreads) {
  FlightRecorder ring;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int peer = 0; peer < 4; ++peer) {
    threads.emplace_back([&, peer] {
      for (int i = 0; i < 500; ++i) ring.end(ring.begin({"send", "pp", 0, 0, peer}), Outcome::done);
    });
  }
  threads.clear();
  std::vector<int> counts(4);
  for (const auto& operation : parse_flight(ring.bytes()).operations) ++counts.at(operation.peer);
  EXPECT_THAT(counts, testing::Each(500));
}

TEST(FlightRecorder, IsWholeAfterAKillAtAnyInstant) {
  const Folder folder;
  for (int trial = 0; trial < 10; ++trial) {
    const std::string file = folder / std::to_string(trial);
    FlightRecorder ring{fs::path(file)};
    const pid_t child = ::fork();
    for (std::uint64_t i = 0; child == 0 && i < UINT32_MAX; ++i) {
      ring.end(ring.begin({i % 2 == 0 ? "all_gather" : "send", "tp", i, 3 * i}), Outcome::done);
    }
    if (child == 0) std::_Exit(1);
    chaos::await("a full ring", [&] {
      const Flight flight = flight_in(chaos::read_file(file));
      return !flight.operations.empty() &&
             flight.operations.back().sequence > FlightRecorder::capacity;
    });
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);

    const Flight flight = flight_in(chaos::read_file(file));
    ASSERT_GE(flight.operations.size(), FlightRecorder::capacity - 1);
    std::uint64_t expected = flight.operations.front().sequence;
    for (const Flight::Operation& operation : flight.operations) {
      ASSERT_EQ(operation.sequence, expected++);
      ASSERT_EQ(operation.bytes, 3 * operation.sequence);
      ASSERT_EQ(operation.operation, operation.sequence % 2 == 0 ? "all_gather" : "send");
    }
  }
}

TEST(FlightRecorder, ReadsACutFileAndRefusesOthers) {
  FlightRecorder ring;
  for (int i = 0; i < 10; ++i) ring.begin({"barrier", "world"});
  EXPECT_EQ(parse_flight(ring.bytes().first(128 * 6 + 50)).operations.size(), 4u);
  EXPECT_THROW(parse_flight(ring.bytes().first(100)), std::runtime_error);
  std::vector later(ring.bytes().begin(), ring.bytes().end());
  later[16] = std::byte{2};
  EXPECT_THAT([&] { parse_flight(later); },
              ThrowsMessage<std::runtime_error>(HasSubstr("version 2")));
}

TEST(FlightRecorder, TakesAStepThatReadersCouldNotAddUpForDamage) {
  for (const std::int64_t forged : {INT64_MIN, std::int64_t{-2}, INT64_MAX / 2, INT64_MAX}) {
    FlightRecorder ring;
    ring.set_step(forged);
    ring.begin({"barrier", "world"});
    EXPECT_THAT([&] { parse_flight(ring.bytes()); },
                ThrowsMessage<std::runtime_error>(HasSubstr("out of range")));
    ring.set_step(7);
    ring.begin({"barrier", "world"});
    const Flight flight = parse_flight(ring.bytes());
    ASSERT_EQ(flight.operations.size(), 1u);
    EXPECT_EQ(flight.operations[0].step, 7);
  }
}

TEST(Format, KeepsAnyTextOnItsLine) {
  const std::string line =
      to_line(Stamped{1500ms, Faulted{"died", 2, MemberId{3}, 1, "a\"b\n\\ \xff<"}});
  EXPECT_EQ(line.find('\n'), std::string::npos);
  const Stamped read = parse_event(line).value();
  EXPECT_EQ(read.time, 1500ms);
  EXPECT_EQ(std::get<Faulted>(read.event).evidence, "a\"b\n\\ \uFFFD<");
  EXPECT_LT(to_line(Stamped{0s, Stack{.text = std::string(1 << 20, '\x01')}}).size(),
            max_line_bytes);
}

TEST(Format, SkipsWhatIsNewAndRefusesWhatIsDamaged) {
  EXPECT_FALSE(parse_event(R"({"event":"invented later","time":1})"));
  EXPECT_TRUE(parse_event(R"({"event":"seated","time":1,"added later":[1]})"));
  for (const std::string& line : std::vector<std::string>{
           R"({"event":"seated","ti)", R"({"event":"seated","time":1e300})",
           R"({"event":"seated","time":1,"rank":"0"})",
           R"({"event":"steps","time":1,"count":9223372036854775807})",
           R"({"event":"steps","time":1,"duration":-8.9e9})",
           R"({"event":"seated","time":1,"generation":-1})",
           R"({"event":"entered","time":1,"phase":"<b>"})", "7", std::string(100'000, '[')}) {
    EXPECT_THROW(parse_event(line), std::runtime_error) << line.substr(0, 80);
  }
  EXPECT_THAT([] { parse_preamble(R"({"format":"regroup-journal","version":2})"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("version 2")));
  EXPECT_THAT([] { parse_preamble(R"({"format":"regroup-journal","version":-8.9e9})"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("out of range")));
}

TEST(Format, CarriesAStatus) {
  const Status read = parse_status(
      to_json({.step = 9, .mesh = {{"tp", 2}}, .members = {{.host = "a\nb", .silence = 250ms}}}));
  EXPECT_EQ(std::tuple(read.step, read.mesh.at("tp"), read.member_losses), std::tuple(9, 2, -1));
  EXPECT_EQ(read.members.at(0).host, "a\nb");
  EXPECT_EQ(read.members.at(0).silence, 250ms);
}

TEST(StepTally, AccountsForMillionsOfStepsInAFewMegabytes) {
  constexpr std::int64_t total = 2'000'000;
  StepTally tally;
  std::size_t bytes = 0;
  std::int64_t last = 0;
  Summary all;
  const auto take = [&](const std::optional<Stamped>& stamped) {
    if (!stamped) return;
    const auto& steps = std::get<Steps>(stamped->event);
    EXPECT_EQ(steps.last - steps.count, std::exchange(last, steps.last));
    all.add(steps.scalars.at("loss"));
    bytes += to_line(*stamped).size();
  };
  for (std::int64_t step = 1; step <= total; ++step) {
    take(tally.begin(step, step * 10ms));
    tally.add("loss", step == 1'234'567 ? 1e6 : 1.0 / 3, {});
    tally.commit(step * 10ms + 9ms);
  }
  take(tally.close());
  EXPECT_EQ(std::tuple(last, all.count, all.max), std::tuple(total, total, 1e6));
  EXPECT_LT(bytes, 3u << 20);
}

TEST(Journal, GivesScalarsToTheirStepAndDropsThoseOfADiscardedOne) {
  const Folder folder;
  Journal journal(folder.path(), Journal::Role::member);
  journal.begin_step(1);
  journal.scalar("loss", 99);
  journal.discard_step();
  journal.record(RankAssigned{1, 0, 1});
  journal.begin_step(1);
  journal.scalar("loss", 2);
  journal.commit_step();
  journal.scalar("loss", 4);
  journal.scalar("norm", NAN);
  journal.commit_step();
  journal.flush(1min);

  EXPECT_EQ(events_in<Discarded>(folder).size(), 1u);
  const std::vector<Steps> steps = events_in<Steps>(folder);
  ASSERT_EQ(steps.size(), 1u);
  EXPECT_EQ(std::tie(steps[0].generation, steps[0].last, steps[0].count), std::tuple(1u, 1, 1));
  const Summary& loss = steps[0].scalars.at("loss");
  EXPECT_EQ(std::tie(loss.count, loss.mean, loss.min, loss.max), std::tuple(2, 3.0, 2.0, 4.0));
  EXPECT_EQ(steps[0].scalars.at("norm").non_finite, 1);
}

TEST(Journal, RefusesScalarsPastItsLimits) {
  Journal journal({}, Journal::Role::member);
  EXPECT_THROW(journal.scalar("", 1), UsageError);
  EXPECT_THROW(journal.scalar(std::string(201, 'n'), 1), UsageError);
  for (int i = 0; i < 64; ++i) journal.scalar(std::to_string(i), 1);
  EXPECT_THAT([&] { journal.scalar("more", 1); }, ThrowsMessage<UsageError>(HasSubstr("64 names")));
  EXPECT_NO_THROW(journal.scalar("0", 1));
}

TEST(Journal, StaysWithinTwoFilesThatBothSayWhoseTheyAre) {
  const Folder folder;
  Journal journal(folder.path(), Journal::Role::coordinator);
  journal.record(Joined{7, MemberId{3}});
  for (int i = 0; i < 530; ++i) journal.record(Stack{.text = std::string(max_stack_bytes, 's')});
  journal.flush(1min);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path() / folder_name), {}), 2);
  EXPECT_LT(contents(folder, older_journal_suffix).size(), max_journal_bytes + max_line_bytes);
  EXPECT_EQ(events_in<Stack>(folder).size(), 530u - 2 * 256);
  EXPECT_EQ(events_in<Joined>(folder).at(0).launch, 7);
}

TEST(Journal, KeepsItsFolderFromBeingPruned) {
  const Folder folder;
  const Fd pruner(::open(folder.path().c_str(), O_RDONLY | O_DIRECTORY));
  {
    const Journal journal(folder.path(), Journal::Role::member);
    EXPECT_NE(::flock(pruner.get(), LOCK_EX | LOCK_NB), 0);
  }
  EXPECT_EQ(::flock(pruner.get(), LOCK_EX | LOCK_NB), 0);
}

TEST(Journal, ThinsMarksThatComeInEveryStep) {
  const Folder folder;
  Journal journal(folder.path(), Journal::Role::member);
  for (int i = 0; i < 5000; ++i) journal.record(Marked{"loading", 0s});
  journal.record(Marked{"evaluation", 1h});
  journal.flush(1min);
  const std::vector<Marked> marks = events_in<Marked>(folder);
  EXPECT_EQ(marks.size(), 2001u);
  EXPECT_EQ(marks.back().name, "evaluation");
}

class Logs : public testing::Test {
 protected:
  Logs() {
    set_log_sink(
        [this](LogLevel level, std::string_view line) { lines.emplace_back(level, line); });
  }
  ~Logs() override { set_log_sink({}); }

  std::vector<std::pair<LogLevel, std::string>> lines;
};

TEST_F(Logs, GoToTheSinkUntilItIsTakenAway) {
  testing::internal::CaptureStderr();
  log::debug("below the level");
  log::warning("two\nlines");
  set_log_sink({});
  log::error("after");
  EXPECT_THAT(lines, ElementsAre(std::pair(LogLevel::warning, "two\\x0alines")));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex("[0-9:.]+ regroup error: after\n"));
}

TEST_F(Logs, AreNotLostToASinkThatThrowsOrLogs) {
  testing::internal::CaptureStderr();
  set_log_sink([](LogLevel, std::string_view) {
    log::info("inner");
    throw 1;
  });
  log::info("outer");
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::MatchesRegex(".*inner\n.*outer\n"));
}

TEST_F(Logs, SayThatAJournalHasNoFolderAndTheMemberGoesOn) {
  const Folder folder;
  std::ofstream(folder / "file") << "in the way";
  Journal journal(folder / "file", Journal::Role::member);
  journal.flight()->begin({"barrier", "world"});
  EXPECT_EQ(parse_flight(journal.flight()->bytes()).operations.size(), 1u);
  EXPECT_THAT(lines.at(0).second, HasSubstr("keeps no record"));
}

TEST_F(Logs, SayThatAStalledFolderIsLeftBehindAndItCatchesUpIfItWakes) {
  const Folder folder;
  const auto writer = std::make_shared<JournalWriter>(folder.path(), true);
  disk_stalls = true;
  writer->start();
  writer->await_flight(1ms)->begin({"barrier", "world"});
  writer->append({now(), RankAssigned{5}}, true);
  writer->close(1ms);
  EXPECT_FALSE(fs::exists(folder.path() / folder_name));
  disk_stalls = false;
  disk_stalls.notify_all();
  writer->flush(1min);

  EXPECT_THAT(lines.at(0).second, HasSubstr("does not answer"));
  EXPECT_EQ(events_in<RankAssigned>(folder).size(), 1u);
  EXPECT_EQ(flight_in(contents(folder, flight_suffix)).operations.size(), 1u);
}

TEST_F(Logs, SayOnceThatTheDiskIsFullAndTheJournalGoesOnWhenThereIsRoom) {
  const Folder folder;
  Journal journal(folder.path(), Journal::Role::coordinator);
  journal.flush(1min);
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight{1000, before.rlim_max};
  ::setrlimit(RLIMIT_FSIZE, &tight);
  for (int i = 0; i < 2; ++i) {
    journal.record(Stack{.text = std::string(2000, 's')});
    journal.flush(1min);
  }
  ::setrlimit(RLIMIT_FSIZE, &before);
  journal.record(RankAssigned{5});
  journal.flush(1min);

  ASSERT_EQ(lines.size(), 1u);
  EXPECT_THAT(lines[0].second, HasSubstr("events are lost"));
  EXPECT_THAT(contents(folder, journal_suffix), HasSubstr("sss\n{\"event\":\"seated\""));
}

TEST(Nvtx, ShowsOperationsStepsAndRecoveriesToAProfiler) {
#ifdef NVTX_PROFILER
  const auto train = [] {
    ::setenv("NVTX_INJECTION64_PATH", NVTX_PROFILER, 1);
    Journal journal({}, Journal::Role::member);
    journal.begin_step(4);
    journal.flight()->end(journal.flight()->begin({"all_reduce", "dp"}), Outcome::failed);
    journal.record(Entered{Phase::repair});
    journal.discard_step();
    journal.record(Recovered{});
    std::_Exit(0);
  };
  // A new process, which has not yet looked for a profiler.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(train(), testing::ExitedWithCode(0),
              "regroup: all_reduce dp;regroup: step 4;regroup: recovery: repair;");
#else
  GTEST_SKIP() << "this build has no CUDA toolkit, and so no NVTX";
#endif
}

}  // namespace
}  // namespace regroup::trace
