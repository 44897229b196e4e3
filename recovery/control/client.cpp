#include "recovery/control/client.hpp"

#include <future>

#include "recovery/control/etcd_lease_store.hpp"
#include "recovery/control/folder_lease_store.hpp"
#include "recovery/control/leader_elector.hpp"
#include "recovery/control/resumable_connection.hpp"
#include "recovery/control/wire.hpp"
#include "recovery/protocol/coordinator/role.hpp"
#include "src/base/log.hpp"
#include "src/base/posix.hpp"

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
      endpoint_({settings.own_ip}, options.job_key, options.run_dir,
                Service::Start::without_coordinator),
      follower_(
          with_addresses(std::move(hello)),
          settings.coordinator ? std::optional(to_string(*settings.coordinator)) : std::nullopt,
          settings.timeout, control_time()),
      peer_monitor_(loop_, latch, follower_.policy(),
                    [this](MemberMessage message) { send(std::move(message)); }) {
  if (!settings.coordinator || may_use_folder_store(options)) start_elector(options);
  post([this] { liveness_lock_.hold(); });
  loop_.repeat([this] { return tick(); });
  // Release the liveness lock after the last message is flushed. Otherwise the coordinator sees
  // this member die first, and drops that message.
  loop_.start("regroup-member", [this] { liveness_lock_.release(); });
}

Client::~Client() {
  loop_.stop([this] {
    announce_end();
    follower_.disconnect();
    apply_effects();
    stopped_ = true;
  });
  if (dump_thread_.joinable()) dump_thread_.join();
  endpoint_.stop();
  elector_.reset();
}

Hello Client::with_addresses(Hello hello) const {
  hello.peer.liveness_lock = liveness_lock_.address();
  hello.peer.endpoint = to_string(endpoint_.address());
  return hello;
}

void Client::start_elector(const Options& options) {
  const auto note_leader = [this](const std::string& endpoint, Term term) {
    post([this, endpoint, term] {
      if (follower_.suspects_coordinator()) follower_.note_leader(endpoint, term, control_time());
    });
  };
  const auto elected = [this](const EpochRecord& epoch) {
    post([this, epoch] {
      become_coordinator(epoch);
      follower_.note_leader(to_string(endpoint_.address()), epoch.term, control_time());
    });
  };
  const auto end = [this](const End& ending) {
    post([this, ending] {
      if (follower_.suspects_coordinator()) follower_.end(ending);
    });
  };
  elector_ = std::make_unique<LeaderElector>(
      options, to_string(endpoint_.address()),
      LeaderElector::Hooks{
          [this](std::optional<EpochRecord> epoch) { endpoint_.commit_epoch(std::move(epoch)); },
          [this] { endpoint_.lose_leadership(); }, note_leader, elected, end});
}

void Client::send(MemberMessage message) {
  post([this, message = std::move(message)]() mutable { follower_.send(std::move(message)); });
}

void Client::beat() {
  post([this] { follower_.send(pulse_(follower_.endpoint(), follower_.extended_deadline())); });
}

std::optional<CoordinatorMessage> Client::await(
    std::optional<std::chrono::steady_clock::time_point> deadline) {
  std::unique_lock lock(mutex_);
  const auto is_ready = [&] { return !inbox_.empty() || latch_.ending() || has_given_up_; };
  if (deadline) {
    changed_.wait_until(lock, *deadline, is_ready);
  } else {
    changed_.wait(lock, is_ready);
  }
  if (inbox_.empty()) {
    if (const auto end = latch_.ending()) throw Terminated(*end);
    return std::nullopt;
  }
  CoordinatorMessage message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

std::optional<End> Client::end() const {
  const std::lock_guard lock(mutex_);
  return end_;
}

bool Client::has_given_up() const {
  const std::lock_guard lock(mutex_);
  return has_given_up_;
}

bool Client::claim(std::uint32_t injection) {
  send(Claim{injection});
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return claimed_ || latch_.ending() || has_given_up_; });
  return std::exchange(claimed_, std::nullopt).value_or(has_given_up_ && !latch_.ending());
}

StoreReply Client::ask_store(StoreRequest request) {
  const std::lock_guard one_at_a_time(store_mutex_);
  request.number = ++store_requests_;
  {
    // The reply to a request that was given up may have come since.
    const std::lock_guard lock(mutex_);
    store_reply_.reset();
  }
  send(std::move(request));
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return store_reply_ || latch_.ending() || has_given_up_; });
  if (store_reply_) return std::move(*store_reply_);
  throw latch_.ending().value_or(Terminated(Reason::failed, "the coordinator is gone or silent"));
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
    if (const auto* outgoing = std::get_if<MemberMessage>(&effect)) {
      connection_->send(wire::encode(*outgoing));
    } else if (auto* message = std::get_if<CoordinatorMessage>(&effect)) {
      deliver(std::move(*message));
    } else if (const auto* call = std::get_if<Follower::Dial>(&effect)) {
      dial(call->endpoint);
    } else {
      become_coordinator(std::nullopt);
    }
  }
  endpoint_.set_successor_since(follower_.successor_since());
  if (follower_.ended() && !std::exchange(retired_, true)) endpoint_.retire();
  if (elector_) {
    const LeaderElector::CandidateState candidate{follower_.member(), follower_.admitted(),
                                                  follower_.dead_endpoint(), follower_.launch(),
                                                  follower_.is_leaderless()};
    const bool has_lease_store = follower_.uses_lease_store() || !follower_.has_joined();
    elector_->update(has_lease_store && follower_.suspects_coordinator() && !retired_
                         ? std::optional(candidate)
                         : std::nullopt);
  }
  const std::lock_guard lock(mutex_);
  has_given_up_ = follower_.has_given_up();
  // A fault alone ends no wait, and would only wake the thread that has just reported it.
  if (has_given_up_ || (latch_.tripped() && latch_.ending())) changed_.notify_all();
}

void Client::dial(const std::string& endpoint) {
  if (connection_) connection_->close();
  if (endpoint.empty()) return;
  const auto on_message = [this](std::string_view text) {
    try {
      follower_.receive(wire::decode_coordinator_message(text), control_time());
    } catch (const wire::Malformed& error) {
      log::warning("the coordinator sent a bad message: {}", error.what());
      follower_.disconnect();
    }
    apply_effects();
  };
  const Address address = parse_address(endpoint);
  is_local_ = is_on_this_machine(address);
  connection_ = is_local_
                    ? loop_.dial(address)
                    : ResumableConnection::dial(loop_, address, follower_.policy().redial_time());
  connection_->start({on_message, [this](Connection::Failure failure, const std::string& why) {
                        lose_connection(failure, why);
                        apply_effects();
                      }});
}

void Client::lose_connection(Connection::Failure failure, const std::string& why) {
  using Failure = Connection::Failure;
  if (failure == Failure::foreign && !follower_.has_joined() && follower_.is_at_first_endpoint()) {
    return follower_.end({Reason::refused, "cannot join the coordinator: " + why});
  }
  if (!follower_.endpoint().empty() && !latch_.ending()) {
    log::write(follower_.last() && follower_.last()->view.index_of(follower_.member()) == 0
                   ? log::Level::warning
                   : log::Level::debug,
               "the coordinator is gone: " + why);
  }
  Follower::Loss loss = is_local_ ? Follower::Loss::absent : Follower::Loss::refused;
  if (failure == Failure::closed || failure == Failure::broken) loss = Follower::Loss::closed;
  follower_.lose_connection(loss, control_time());
}

void Client::become_coordinator(const std::optional<EpochRecord>& epoch) {
  LeaderElector* elector = epoch ? elector_.get() : nullptr;
  if (!follower_.last()) {  // etcd has elected this member to form the job.
    return endpoint_.host(std::make_shared<CoordinatorRole>(epoch, launch_stamp()), elector, {});
  }
  Candidacy candidacy{follower_.policy(), *follower_.last(), epoch, follower_.silence_time_left(),
                      !outlives_launcher_ || elector != nullptr};
  // With a lease store, newcomers find the successor through that. The first coordinator's address
  // is then left free, as node 0 may want it back.
  endpoint_.host(std::make_shared<CoordinatorRole>(std::move(candidacy), control_time()), elector,
                 elector != nullptr ? std::nullopt : first_coordinator_);
}

void Client::deliver(CoordinatorMessage message) {
  if (const auto* request = std::get_if<ProbeRequest>(&message))
    return peer_monitor_.probe_peers(*request);
  if (const auto* request = std::get_if<Kill>(&message)) return peer_monitor_.kill(*request);
  if (std::holds_alternative<DumpStack>(message)) return dump_stack();
  const auto* decision = std::get_if<Decision>(&message);
  if (decision != nullptr) peer_monitor_.adopt(decision->view, follower_.member());

  std::unique_lock lock(mutex_);
  if (auto* stop = std::get_if<Stop>(&message)) {
    latch_.raise(std::move(stop->fault));
  } else if (const auto* yield = std::get_if<Yield>(&message)) {
    yield_takes_snapshot_ = yield->takes_snapshot;
    yield_ = true;
  } else if (const auto* answer = std::get_if<Answer>(&message)) {
    claimed_ = answer->granted;
  } else if (auto* reply = std::get_if<StoreReply>(&message)) {
    store_reply_ = std::move(*reply);
  } else if (const auto* end = std::get_if<End>(&message)) {
    end_announced_ = true;
    end_ = *end;
    latch_.end(Terminated(end->reason, end->message));
  } else {
    if (decision != nullptr) {
      // The latch is opened here. If the training thread did it later, it could wipe out a Stop
      // that follows this decision.
      const Generation generation = decision->view.generation;
      yield_ = false;
      latch_.open(generation);
      if (decision->cut_short) latch_.raise(lost_in_recovery(generation));
    }
    inbox_.push_back(std::move(message));
  }
  lock.unlock();  // Or a waiter that takes this thread's core would block again at once.
  changed_.notify_all();
}

/// The stack is read on another thread, because the heartbeats must go on.
void Client::dump_stack() {
  if (std::exchange(is_dumping_, true)) return;
  if (dump_thread_.joinable()) dump_thread_.join();
  const auto answer = [this](std::string text) {
    text.resize(std::min(text.size(), Backtrace::max_bytes));
    post([this, text = std::move(text)] {
      is_dumping_ = false;
      follower_.send(Backtrace{text});
    });
  };
  try {
    dump_thread_ = start_thread(
        "regroup-stack", [this, answer] { answer(backtrace_ ? backtrace_() : std::string()); });
  } catch (const std::system_error& error) {
    answer(fmt::format("no thread could be started to read it: {}", error.what()));
  }
}

Duration Client::tick() {
  // Posted, so that it follows the messages that the member sent before it ended.
  if (latch_.ending()) post([this] { announce_end(); });
  const Time now = control_time();
  Heartbeat heartbeat = pulse_(follower_.endpoint(), follower_.extended_deadline());
  peer_monitor_.watch(heartbeat, follower_.has_given_up(), now);
  follower_.tick(std::move(heartbeat), now);
  apply_effects();
  return follower_.policy().heartbeat_interval();
}

/// Tells the coordinator that this member has ended. A reason that concerns the whole job is passed
/// on, and ends all members. For any other, the member just disconnects.
void Client::announce_end() {
  const std::optional<Terminated> end = latch_.ending();
  if (!end || std::exchange(end_announced_, true)) return;
  const Reason reason = end->reason();
  if (reason == Reason::mismatch || reason == Reason::state_lost || reason == Reason::stopped) {
    follower_.send(End{reason, end->what()});
  } else {
    follower_.disconnect();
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
  connection->send(wire::encode(MemberMessage(command)));
  std::future<std::string> text = reply.get_future();
  loop.start("regroup-ctl");
  const bool in_time = text.wait_for(std::chrono::seconds(10)) == std::future_status::ready;
  loop.stop([&] { connection->close(); });

  const std::string reply_text = in_time ? text.get() : "";
  if (reply_text.empty()) {
    throw std::runtime_error(
        fmt::format("cannot reach the coordinator at {}: {}", to_string(coordinator), problem));
  }
  const CoordinatorMessage message = wire::decode_coordinator_message(reply_text);
  if (const auto* answer = std::get_if<Answer>(&message)) return *answer;
  const auto* end = std::get_if<End>(&message);
  return {false, end != nullptr ? end->message : "the coordinator's answer makes no sense"};
}

Answer send_command(const Options& options, Command command) {
  command.job_key = options.job_key;
  if (!options.rendezvous.empty()) {
    const std::optional<LeaseStore::Leadership> leadership = EtcdLeaseStore(options).leadership();
    if (!leadership) throw std::runtime_error("etcd knows of no coordinator for that job");
    return send_command(parse_address(leadership->endpoint), command);
  }
  const std::string& endpoint = options.coordinator.empty() ? options.master : options.coordinator;
  if (!may_use_folder_store(options)) return send_command(parse_address(endpoint), command);
  try {
    Answer answer = send_command(parse_address(endpoint), command);
    if (!answer.is_premature) return answer;
  } catch (const std::runtime_error& error) {
    log::debug("{}", error.what());
  }
  FolderLeaseStore folder(options.checkpoint_dir, options.master);
  const std::optional<LeaseStore::Leadership> leadership = folder.leadership();
  if (leadership && leadership->is_open_to_us)
    return send_command(parse_address(leadership->endpoint), command);
  if (!leadership && folder.record().value().is_over) return {false, "the job is not running"};
  throw std::runtime_error("the job has no coordinator at present");
}

}  // namespace regroup
