#include "recovery/control/service.hpp"

#include <future>

#include "recovery/control/leader_elector.hpp"
#include "recovery/control/wire.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

using namespace protocol;
using namespace std::chrono_literals;

/// For a caller to say what it wants, and for a member to hang up after its End.
constexpr Duration idle_time = 30s;

}  // namespace

Time control_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

std::int64_t launch_stamp() {
  return Duration(std::chrono::system_clock::now().time_since_epoch()).count();
}

Service::Service(const Address& address, const std::string& job_key,
                 const std::filesystem::path& run_dir)
    : Service(address, job_key, run_dir, true) {}

Service::Service(const Address& address, const std::string& job_key, Standby /*door*/,
                 const std::filesystem::path& run_dir)
    : Service(address, job_key, run_dir, false) {}

Service::Service(const Address& address, const std::string& job_key, std::filesystem::path run_dir,
                 bool is_first)
    : job_key_(job_key),
      run_dir_(std::move(run_dir)),
      loop_(job_key),
      address_(listen(resolve(address, job_key))) {
  if (is_first) {
    coordinator_.emplace(std::nullopt, launch_stamp());
    if (!is_loopback(address_.host)) coordinator_->seek_lease_store();
    journal_.emplace(run_dir_, trace::Journal::Role::coordinator);
  }
  loop_.repeat([this] { return tick(); });
  loop_.start("regroup-coord");
}

Service::~Service() { stop(); }

void Service::stop() {
  std::call_once(stopped_, [this] {
    loop_.stop([this] { step_down(); });
    own_elector_.reset();
  });
}

Service::Status Service::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

std::optional<trace::Status> Service::inspect() {
  auto answer = std::make_shared<std::promise<std::optional<trace::Status>>>();
  auto reply = answer->get_future();
  loop_.post([this, answer] {
    answer->set_value(coordinator_ ? std::optional(coordinator_->status(control_time()))
                                   : std::nullopt);
  });
  return reply.wait_for(1s) == std::future_status::ready ? reply.get() : std::nullopt;
}

void Service::lose_initial_member(Rank rank) {
  post([rank](Coordinator& coordinator) {
    coordinator.command({.verb = Command::Verb::absent, .rank = rank}, control_time());
  });
}

void Service::expect_newcomers(bool expected) {
  post([=](Coordinator& coordinator) { coordinator.expect_newcomers(expected, control_time()); });
}

void Service::stop_job() {
  post([](Coordinator& coordinator) {
    coordinator.command({.verb = Command::Verb::stop}, control_time());
  });
}

void Service::record_failure(const std::string& why) {
  auto done = std::make_shared<std::promise<void>>();
  loop_.post([this, why, done] {
    record({trace::Ended::of(Terminated::Reason::failed, why)});
    done->set_value();
  });
  done->get_future().wait_for(1s);
}

void Service::host(Coordinator coordinator, LeaderElector* elector,
                   std::optional<Address> also_at) {
  loop_.post([this, coordinator = std::move(coordinator), elector,
              also_at = std::move(also_at)]() mutable {
    if (coordinator_) step_down();
    coordinator_ = std::move(coordinator);
    elector_ = elector;
    also_at_ = std::move(also_at);
    try {
      if (!journal_) journal_.emplace(run_dir_, trace::Journal::Role::coordinator);
    } catch (const std::exception& error) {
      log::warning("the new coordinator keeps no journal: {}", error.what());
    }
  });
}

void Service::commit_epoch(std::optional<EpochRecord> epoch) {
  post([epoch = std::move(epoch)](Coordinator& coordinator) {
    coordinator.commit_epoch(epoch, control_time());
  });
}

void Service::lose_leadership() {
  loop_.post([this] { give_way(); });
}

void Service::give_way() {
  if (coordinator_) log::warning("another member has been elected coordinator");
  retired_ = retired_ || own_elector_;  // With no member, it cannot be elected again.
  step_down();
}

void Service::retire() {
  loop_.post([this] {
    retired_ = true;
    if (!coordinator_) loop_.stop_listening();
  });
}

void Service::step_down() {
  coordinator_.reset();
  while (!sessions_.empty()) close(sessions_.begin()->second);
  if (retired_) loop_.stop_listening();
  const std::lock_guard lock(mutex_);
  status_.members = 0;
}

void Service::post(std::function<void(Coordinator&)> event) {
  loop_.post([this, event = std::move(event)] {
    if (coordinator_) event(*coordinator_);
    apply_effects();
  });
}

Address Service::listen(const Address& address) {
  return loop_.listen(address, [this](auto connection) { accept(std::move(connection)); });
}

Service::Session& Service::accept(std::shared_ptr<Connection> connection) {
  Session& session = sessions_[connection.get()];
  session.connection = std::move(connection);
  session.expires = control_time() + idle_time;
  session.connection->start({[this, &session](std::string_view text) {
                               receive(session, text);
                               apply_effects();
                             },
                             [this, &session](Connection::Failure, const std::string& why) {
                               lose(session, why);
                               apply_effects();
                             }});
  return session;
}

/// The connection has been a session of its own until its first message.
void Service::answer_line(Session& session, const ResumableConnection::Greeting& greeting) {
  const std::shared_ptr<Connection> connection = session.connection;
  sessions_.erase(connection.get());
  if (!lines_.contains(greeting.token)) {
    if (!greeting.is_new) {
      connection->send("unknown");
      return connection->close();
    }
    accept(lines_[greeting.token] = std::make_shared<ResumableConnection>()).token = greeting.token;
  } else if (coordinator_) {
    coordinator_->note_outage();
  }
  lines_.at(greeting.token)->answer(connection, greeting);
}

void Service::receive(Session& session, std::string_view text) {
  if (session.member == MemberId::none && session.token.empty()) {
    if (const auto greeting = ResumableConnection::Greeting::parse(text))
      return answer_line(session, *greeting);
  }
  try {
    MemberMessage request = wire::decode_member_message(text);
    if (session.member == MemberId::none) return greet(session, std::move(request));
    if (coordinator_) coordinator_->receive(session.member, std::move(request), control_time());
  } catch (const wire::Malformed& error) {
    const End end{Terminated::Reason::refused, fmt::format("bad message: {}", error.what())};
    session.connection->send(wire::encode(CoordinatorMessage(end)));
    lose(session, "it sent a " + end.message);
  }
}

void Service::greet(Session& session, MemberMessage request) {
  auto* rejoin = std::get_if<Rejoin>(&request);
  Coordinator::Admission reply =
      NotLeader{rejoin != nullptr && rejoin->successor_since < successor_since_};
  std::string liveness_lock;
  if (!coordinator_) {
    if (std::holds_alternative<Command>(request))
      reply = Answer{false, "no coordinator is there", true};
  } else if (auto* hello = std::get_if<Hello>(&request)) {
    liveness_lock = hello->peer.liveness_lock;
    if (master_.empty() || hello->rank == 0) master_ = hello->master;
    reply = coordinator_->join(std::move(*hello), control_time());
  } else if (rejoin != nullptr) {
    liveness_lock = rejoin->hello.peer.liveness_lock;
    reply = coordinator_->rejoin(std::move(*rejoin), control_time());
  } else if (const auto* command = std::get_if<Command>(&request)) {
    reply = coordinator_->command(*command, control_time());
  } else {
    throw wire::Malformed("it is no greeting");
  }
  if (const auto* id = std::get_if<MemberId>(&reply)) return admit(session, *id, liveness_lock);
  session.connection->send(wire::encode(std::get<CoordinatorMessage>(reply)));
  close(session);
}

void Service::admit(Session& session, MemberId id, const std::string& liveness_lock) {
  if (const auto former = members_.find(id); former != members_.end()) close(*former->second);
  session.member = id;
  session.expires.reset();
  session.is_host = LivenessLockView::is_of_this_process(liveness_lock);
  members_[id] = &session;
  try {
    if (std::optional<LivenessLockView> view = LivenessLockView::open(liveness_lock)) {
      session.watch = std::make_unique<LivenessWatch>(std::move(*view), [this, id] {
        post([id](Coordinator& to) { to.lose(id, "its process ended", control_time()); });
      });
    }
  } catch (const std::system_error& error) {
    log::warning("will see the death of member {} only by its connection: {}",
                 static_cast<std::uint32_t>(id), error.what());
  }
}

void Service::lose(Session& session, std::string evidence) {
  if (coordinator_ && session.member != MemberId::none) {
    coordinator_->lose(session.member, std::move(evidence), control_time());
  }
  close(session);
}

void Service::close(Session& session) {
  session.connection->close();
  members_.erase(session.member);
  lines_.erase(session.token);
  sessions_.erase(session.connection.get());
}

Duration Service::tick() {
  const Time now = control_time();
  if (coordinator_) coordinator_->tick(now);
  apply_effects();
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    Session& session = (next++)->second;
    if (session.expires && now > *session.expires) close(session);
  }
  const std::optional<Policy> policy = coordinator_ ? coordinator_->known_policy() : std::nullopt;
  return policy ? policy->heartbeat_interval() : 20ms;
}

void Service::probe(MemberId id, const std::string& endpoint, Duration patience) {
  if (!probed_.insert(id).second) return;
  loop_.probe(parse_address(endpoint), patience, [this, id](EventLoop::ProbeResult probe_result) {
    probed_.erase(id);
    post([id, probe_result](Coordinator& to) {
      if (probe_result == EventLoop::ProbeResult::absent)
        to.lose(id, "its process ended", control_time());
      if (probe_result == EventLoop::ProbeResult::refused) to.note_refusal(id, control_time());
    });
  });
}

/// The host hears last. It may die of what it does next, and take this thread with it, and the
/// others can take over only a job that they know of.
void Service::send(const Effects& effects) {
  for (const bool to_host : {false, true}) {
    for (const auto& [to, order] : effects.orders) {
      Connection::Text text;
      for (const MemberId id :
           to == MemberId::none ? std::span(effects.initial_members) : std::span(&to, 1)) {
        const auto found = members_.find(id);
        if (found == members_.end() || found->second->is_host != to_host) continue;
        if (!text) text = std::make_shared<const std::string>(wire::encode(order));
        found->second->connection->send_shared({}, text);
        // Left open, as its hanging up shows that it has heard.
        if (std::holds_alternative<End>(order)) found->second->expires = control_time() + idle_time;
      }
    }
  }
}

void Service::record(std::vector<trace::Event> events) {
  if (!journal_ || silenced_) return;
  // The hung member may be this very process, which is about to be killed.
  bool is_last_chance = false;
  for (trace::Event& event : events) {
    is_last_chance = is_last_chance || std::holds_alternative<trace::Stack>(event);
    journal_->record(std::move(event));
  }
  if (is_last_chance) journal_->flush(100ms);
}

void Service::apply_effects() {
  if (!coordinator_) return;
  Coordinator& coordinator = *coordinator_;
  if (coordinator.has_lost_leadership()) return give_way();
  Effects effects = coordinator.effects();
  const std::optional<Policy>& policy = coordinator.known_policy();
  record(std::move(effects.events));
  for (const Peer& peer : effects.kills) {
    if (!LivenessLockView::kill_owner(peer.liveness_lock)) continue;
    post([id = peer.member](Coordinator& to) { to.lose(id, "it was killed", control_time()); });
  }
  {
    // Before any order leaves: a launcher must know why a worker exits by the time that it does.
    const std::lock_guard lock(mutex_);
    if (!status_.policy) status_.policy = policy;
    status_.members = coordinator.members().size();
    if (!status_.outcome && coordinator.outcome() && coordinator.is_leader()) {
      status_.outcome = coordinator.outcome();
      status_.ended_at = coordinator.members().position();
      status_.has_stepped = coordinator.has_stepped();
      if (elector_ != nullptr) elector_->resign(!coordinator.may_have_rival());
    }
  }
  // With no arbiter, members on other machines know no other address.
  if (also_at_ && (coordinator.is_leader() || elector_ == nullptr)) try {
      if (is_on_this_machine(*also_at_)) listen(*also_at_);
      also_at_.reset();
    } catch (const std::system_error& error) {
      log::debug("newcomers must call {}: {}", to_string(address_), error.what());
      if (coordinator.is_leader()) also_at_.reset();
    }
  for (const auto& [alarming, text] : effects.notes) {
    if (!silenced_) log::write(alarming ? log::Level::warning : log::Level::info, text);
  }
  send(effects);
  for (const auto& [id, endpoint] : effects.probes)
    probe(id, endpoint, policy.value().heartbeat_timeout);
  if (effects.proposal) consult_lease_store(std::move(*effects.proposal));
  if (elector_ == nullptr) return;
  elector_->stand_aside(coordinator.stands_aside());
  if (coordinator.outcome() && !coordinator.is_leader()) {
    elector_->resign(false);
    step_down();
  }
}

void Service::consult_lease_store(EpochRecord proposal) {
  if (elector_ != nullptr) return elector_->propose(std::move(proposal));
  const Coordinator& coordinator = coordinator_.value();
  const Options options{.master = master_,
                        .job_key = job_key_,
                        .checkpoint_dir = coordinator.known_policy().value().checkpoint_dir};
  own_elector_ = std::make_unique<LeaderElector>(
      options, to_string(address_),
      LeaderElector::Hooks{
          [this](std::optional<EpochRecord> epoch) { commit_epoch(std::move(epoch)); },
          [this] { lose_leadership(); }});
  elector_ = own_elector_.get();
  elector_->found(coordinator.launch());
}

}  // namespace regroup
