#include "control/client.hpp"

#include <future>

#include "base/log.hpp"
#include "base/posix.hpp"
#include "control/elector.hpp"
#include "control/etcd_arbiter.hpp"
#include "control/folder_arbiter.hpp"
#include "control/line.hpp"
#include "control/wire.hpp"

namespace regroup {

using namespace protocol;
using Reason = Terminated::Reason;

Client::Client(const Options& options, const Settings& settings, Hello hello, FaultLatch& latch,
               Pulse pulse)
    : latch_(latch),
      pulse_(std::move(pulse)),
      backtrace_(settings.backtrace),
      first_coordinator_(settings.coordinator),
      outlives_launcher_(settings.coordinator && !options.coordinator.empty()),
      loop_(options.job_key),
      door_({settings.own_ip}, options.job_key, Service::Door{}, options.run_dir),
      follower_(
          complete(std::move(hello)),
          settings.coordinator ? std::optional(to_string(*settings.coordinator)) : std::nullopt,
          settings.patience, control_time()),
      lookout_(loop_, latch, follower_.policy(), [this](Request news) { send(std::move(news)); }) {
  if (!settings.coordinator || may_meet_in_folder(options)) start_elector(options);
  post([this] { lifeline_.hold(); });
  loop_.repeat([this] { return tick(); });
  // The lifeline goes last: it would overtake our last words, and the dead are not heard.
  loop_.start("regroup-member", [this] { lifeline_.release(); });
}

Client::~Client() {
  loop_.stop([this] {
    announce_end();
    follower_.hang_up();
    apply_effects();
    stopped_ = true;
  });
  if (witness_.joinable()) witness_.join();
  door_.stop();
  elector_.reset();
}

Hello Client::complete(Hello hello) const {
  hello.peer.lifeline = lifeline_.address();
  hello.peer.door = to_string(door_.address());
  return hello;
}

void Client::start_elector(const Options& options) {
  const auto refer = [this](const std::string& door, Term term) {
    post([this, door, term] { follower_.refer(door, term, control_time()); });
  };
  const auto elected = [this](const Charter& charter) {
    post([this, charter] {
      take_over(charter);
      follower_.refer(to_string(door_.address()), charter.term, control_time());
    });
  };
  const auto end = [this](const End& ending) {
    post([this, ending] {
      if (follower_.is_doubtful()) follower_.end(ending);
    });
  };
  elector_ = std::make_unique<Elector>(
      options, to_string(door_.address()),
      Elector::Hooks{[this](std::optional<Charter> charter) { door_.ratify(std::move(charter)); },
                     [this] { door_.depose(); }, refer, elected, end});
}

void Client::send(Request request) {
  post([this, request = std::move(request)]() mutable { follower_.send(std::move(request)); });
}

void Client::beat() {
  post([this] { follower_.send(pulse_(follower_.door(), follower_.reprieved_until())); });
}

std::optional<Order> Client::await(std::optional<std::chrono::steady_clock::time_point> deadline) {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return !inbox_.empty() || latch_.ending() || away_; };
  if (deadline) {
    changed_.wait_until(lock, *deadline, has_news);
  } else {
    changed_.wait(lock, has_news);
  }
  if (inbox_.empty()) {
    if (const auto end = latch_.ending()) throw Terminated(*end);
    return std::nullopt;
  }
  Order order = std::move(inbox_.front());
  inbox_.pop_front();
  return order;
}

std::optional<End> Client::end() const {
  const std::lock_guard lock(mutex_);
  return end_;
}

bool Client::is_away() const {
  const std::lock_guard lock(mutex_);
  return away_;
}

bool Client::claim(std::uint32_t injection) {
  send(Claim{injection});
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return claimed_ || latch_.ending() || away_; });
  return std::exchange(claimed_, std::nullopt).value_or(away_ && !latch_.ending());
}

void Client::post(std::function<void()> event) {
  loop_.post([this, event = std::move(event)] {
    if (stopped_) return;
    event();
    apply_effects();
  });
}

void Client::apply_effects() {
  for (Follower::Effect& effect : follower_.effects()) {
    if (const auto* request = std::get_if<Request>(&effect)) {
      connection_->send(wire::encode(*request));
    } else if (auto* order = std::get_if<Order>(&effect)) {
      deliver(std::move(*order));
    } else if (const auto* call = std::get_if<Follower::Dial>(&effect)) {
      dial(call->door);
    } else {
      take_over(std::nullopt);
    }
  }
  door_.set_heir_since(follower_.heir_since());
  if (follower_.ended() && !std::exchange(retired_, true)) door_.retire();
  if (elector_) {
    const Elector::Plight plight{follower_.member(), follower_.admitted(), follower_.dead_door(),
                                 follower_.launch(), follower_.adrift()};
    const bool has_arbiter = follower_.is_arbitrated() || follower_.member() == MemberId::none;
    elector_->update(has_arbiter && follower_.is_doubtful() && !retired_ ? std::optional(plight)
                                                                         : std::nullopt);
  }
  const std::lock_guard lock(mutex_);
  away_ = follower_.away();
  if (away_ || latch_.tripped()) changed_.notify_all();
}

void Client::dial(const std::string& door) {
  if (connection_) connection_->close();
  if (door.empty()) return;
  const auto on_message = [this](std::string_view text) {
    try {
      follower_.receive(wire::decode_order(text), control_time());
    } catch (const wire::Malformed& error) {
      log::warning("the coordinator sent a bad message: {}", error.what());
      follower_.hang_up();
    }
    apply_effects();
  };
  const Address address = parse_address(door);
  is_local_ = is_on_this_machine(address);
  connection_ = is_local_ ? loop_.dial(address)
                          : Line::dial(loop_, address, follower_.policy().redial_time());
  connection_->start({on_message, [this](Connection::Failure failure, const std::string& why) {
                        lose_line(failure, why);
                        apply_effects();
                      }});
}

void Client::lose_line(Connection::Failure failure, const std::string& why) {
  using Failure = Connection::Failure;
  if (failure == Failure::foreign && follower_.member() == MemberId::none &&
      follower_.is_at_first_door()) {
    return follower_.end({Reason::refused, "cannot join the coordinator: " + why});
  }
  if (!follower_.door().empty() && !latch_.ending()) {
    log::write(follower_.last() && follower_.last()->view.index_of(follower_.member()) == 0
                   ? log::Level::warning
                   : log::Level::debug,
               "the coordinator is gone: " + why);
  }
  Follower::Loss loss = is_local_ ? Follower::Loss::absent : Follower::Loss::refused;
  if (failure == Failure::closed || failure == Failure::broken) loss = Follower::Loss::closed;
  follower_.lose_line(loss, control_time());
}

void Client::take_over(std::optional<Charter> charter) {
  const Time now = control_time();
  const std::optional<Decision>& last = follower_.last();
  Elector* elector = charter ? elector_.get() : nullptr;
  if (!last) return door_.host(Coordinator(std::move(charter), launch_stamp()), elector, {});
  Coordinator successor(follower_.policy(), *last, std::move(charter), now,
                        follower_.patience_left());
  successor.expect_newcomers(!outlives_launcher_ || elector != nullptr, now);
  // With an arbiter newcomers need no such help, and node 0 may want its address back.
  door_.host(std::move(successor), elector, elector != nullptr ? std::nullopt : first_coordinator_);
}

void Client::deliver(Order order) {
  if (const auto* survey = std::get_if<Survey>(&order)) return lookout_.survey(*survey);
  if (const auto* expel = std::get_if<Expel>(&order)) return lookout_.expel(*expel);
  if (std::holds_alternative<Summons>(order)) return answer_summons();
  const auto* decision = std::get_if<Decision>(&order);
  if (decision != nullptr) lookout_.adopt(decision->view, follower_.member());

  const std::lock_guard lock(mutex_);
  if (auto* stop = std::get_if<Stop>(&order)) {
    latch_.raise(std::move(stop->fault));
  } else if (std::holds_alternative<Yield>(order)) {
    yield_ = true;
  } else if (const auto* answer = std::get_if<Answer>(&order)) {
    claimed_ = answer->granted;
  } else if (const auto* end = std::get_if<End>(&order)) {
    end_announced_ = true;
    end_ = *end;
    latch_.end(Terminated(end->reason, end->message));
  } else {
    if (decision != nullptr) {
      // Here and not on the training thread, or it could wipe out the Stop that comes next.
      const Generation generation = decision->view.generation;
      yield_ = false;
      latch_.open(generation);
      if (decision->cut_short) latch_.raise(lost_in_recovery(generation));
    }
    inbox_.push_back(std::move(order));
  }
  changed_.notify_all();
}

/// Not on this thread, whose heartbeats must go on.
void Client::answer_summons() {
  if (std::exchange(testifying_, true)) return;
  if (witness_.joinable()) witness_.join();
  const auto answer = [this](std::string text) {
    text.resize(std::min(text.size(), Backtrace::max_bytes));
    post([this, text = std::move(text)] {
      testifying_ = false;
      follower_.send(Backtrace{text});
    });
  };
  try {
    witness_ = start_thread("regroup-stack",
                            [this, answer] { answer(backtrace_ ? backtrace_() : std::string()); });
  } catch (const std::system_error& error) {
    answer(fmt::format("no thread could be started to read it: {}", error.what()));
  }
}

Duration Client::tick() {
  // Behind whatever the member sent before it ended.
  if (latch_.ending()) post([this] { announce_end(); });
  const Time now = control_time();
  Heartbeat heartbeat = pulse_(follower_.door(), follower_.reprieved_until());
  lookout_.watch(heartbeat, follower_.away(), now);
  follower_.tick(std::move(heartbeat), now);
  apply_effects();
  return follower_.policy().heartbeat_interval();
}

/// What ends this member for the job's sake, and not for its own, ends all of them.
void Client::announce_end() {
  const std::optional<Terminated> end = latch_.ending();
  if (!end || std::exchange(end_announced_, true)) return;
  const Reason reason = end->reason();
  if (reason == Reason::mismatch || reason == Reason::state_lost || reason == Reason::stopped) {
    follower_.send(End{reason, end->what()});
  } else {
    follower_.hang_up();
  }
}

Answer send_command(const Address& coordinator, const Command& command) {
  EventLoop loop(command.job_key);
  const std::shared_ptr<Connection> connection =
      loop.dial(resolve(coordinator, command.job_key), std::chrono::seconds(2));
  std::promise<std::string> reply;
  std::string problem = "it does not answer";
  connection->start({[&](std::string_view text) {
                       connection->close();
                       reply.set_value(std::string(text));
                     },
                     [&](Connection::Failure /*failure*/, const std::string& why) {
                       problem = why;
                       reply.set_value({});
                     }});
  connection->send(wire::encode(Request(command)));
  std::future<std::string> text = reply.get_future();
  loop.start("regroup-ctl");
  const bool in_time = text.wait_for(std::chrono::seconds(10)) == std::future_status::ready;
  loop.stop([&] { connection->close(); });

  const std::string line = in_time ? text.get() : "";
  if (line.empty()) {
    throw std::runtime_error(
        fmt::format("cannot reach the coordinator at {}: {}", to_string(coordinator), problem));
  }
  const Order order = wire::decode_order(line);
  if (const auto* answer = std::get_if<Answer>(&order)) return *answer;
  const auto* end = std::get_if<End>(&order);
  return {false, end != nullptr ? end->message : "the coordinator's answer makes no sense"};
}

Answer send_command(const Options& options, Command command) {
  command.job_key = options.job_key;
  if (!options.rendezvous.empty()) {
    const std::optional<Arbiter::Office> office = EtcdArbiter(options).office();
    if (!office) throw std::runtime_error("etcd knows of no coordinator for that job");
    return send_command(parse_address(office->door), command);
  }
  const std::string& door = options.coordinator.empty() ? options.master : options.coordinator;
  if (!may_meet_in_folder(options)) return send_command(parse_address(door), command);
  try {
    Answer answer = send_command(parse_address(door), command);
    if (!answer.is_premature) return answer;
  } catch (const std::runtime_error& error) {
    log::debug("{}", error.what());
  }
  FolderArbiter folder(options.checkpoint_dir, options.master);
  const std::optional<Arbiter::Office> office = folder.office();
  if (office && office->is_open_to_us) return send_command(parse_address(office->door), command);
  if (!office && folder.record().value().is_over) return {false, "the job is not running"};
  throw std::runtime_error("the job has no coordinator at present");
}

}  // namespace regroup
