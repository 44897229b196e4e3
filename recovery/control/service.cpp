#include "recovery/control/service.hpp"

#include <future>

#include "recovery/control/leader_elector.hpp"
#include "recovery/control/wire.hpp"
#include "recovery/protocol/coordinator/role.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

using namespace protocol;
using namespace std::chrono_literals;

/// How long a caller has to send its greeting, and a member to close its connection after its End.
constexpr Duration idle_time = 30s;

End refusal_of_other_job(const std::string& callers, const std::string& own) {
  const auto describe = [](const std::string& name) {
    return name.empty() ? "a job with no name" : name;
  };
  return End::refusal(fmt::format(
      "this process belongs to {}, but the coordinator at its address serves {}. Give each job a "
      "MASTER_PORT of its own, or set REGROUP_SPARE=1 to join that job",
      describe(callers), describe(own)));
}

}  // namespace

Time control_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

std::int64_t launch_stamp() {
  return Duration(std::chrono::system_clock::now().time_since_epoch()).count();
}

Service::Service(const Address& address, const std::string& job_key, std::filesystem::path run_dir,
                 Start start, std::optional<std::string> job_name)
    : job_key_(job_key),
      job_name_(std::move(job_name)),
      run_dir_(std::move(run_dir)),
      loop_(job_key),
      address_(listen(resolve(address, job_key))) {
  if (start == Start::with_coordinator) begin_launch();
  loop_.repeat([this] { return tick(); });
  loop_.start("regroup-coord");
}

void Service::begin_launch() {
  role_ = std::make_shared<CoordinatorRole>(std::nullopt, launch_stamp());
  if (!is_loopback(address_.host)) role_->leader()->seek_lease_store();
  journal_.emplace(run_dir_, trace::Journal::Role::coordinator);
}

/// The job has ended with a restart of all its workers. The new ones may call before the old ones
/// have gone, and will get the same ids, so the old connections are cut off from the coordinator.
void Service::begin_next_launch() {
  const std::shared_ptr<CoordinatorRole> last = role_;
  for (const auto& [id, session] : std::exchange(members_, {})) {
    session->member = MemberId::none;
    session->is_of_last_launch = true;
    session->watch.reset();
  }
  elector_ = nullptr;
  own_elector_.reset();
  begin_launch();
  role_->leader()->follow_restart(*last->leader());
  role_->leader()->expect_newcomers(expects_newcomers_, control_time());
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
    answer->set_value(role_ ? std::optional(role_->status(control_time())) : std::nullopt);
  });
  return reply.wait_for(1s) == std::future_status::ready ? reply.get() : std::nullopt;
}

void Service::lose_initial_member(Rank rank) {
  post([rank](CoordinatorRole& role, Time now) {
    role.command({.verb = Command::Verb::absent, .rank = rank}, now);
  });
}

void Service::expect_newcomers(bool expected) {
  post([this, expected](CoordinatorRole& role, Time now) {
    expects_newcomers_ = expected;
    if (Coordinator* leader = role.leader()) leader->expect_newcomers(expected, now);
  });
}

void Service::stop_job() {
  post([](CoordinatorRole& role, Time now) { role.command({.verb = Command::Verb::stop}, now); });
}

void Service::record_failure(const std::string& why) {
  auto done = std::make_shared<std::promise<void>>();
  loop_.post([this, why, done] {
    record({trace::Ended::of(Terminated::Reason::failed, why)});
    done->set_value();
  });
  done->get_future().wait_for(1s);
}

void Service::host(std::shared_ptr<CoordinatorRole> role, LeaderElector* elector,
                   std::optional<Address> also_at) {
  loop_.post([this, role = std::move(role), elector, also_at = std::move(also_at)]() mutable {
    if (role_) step_down();
    role_ = std::move(role);
    elector_ = elector;
    also_at_ = std::move(also_at);
    try {
      if (!journal_) journal_.emplace(run_dir_, trace::Journal::Role::coordinator);
    } catch (const std::exception& error) {
      log::warning("the new coordinator keeps no journal: {}", error.what());
    }
    loop_.repeat([this] { return tick(); });  // Ends the long pause of a service with no role.
  });
}

void Service::commit_epoch(std::optional<EpochRecord> epoch) {
  post([epoch = std::move(epoch)](CoordinatorRole& role, Time now) {
    if (Coordinator* leader = role.leader()) leader->commit_epoch(epoch, now);
  });
}

void Service::lose_leadership() {
  loop_.post([this] { yield_leadership(); });
}

void Service::yield_leadership() {
  if (role_) log::warning("another member has been elected coordinator");
  // A first coordinator has no member, so it can never be elected again.
  retired_ = retired_ || own_elector_;
  step_down();
}

void Service::retire() {
  loop_.post([this] {
    retired_ = true;
    if (!role_) loop_.stop_listening();
  });
}

void Service::step_down() {
  role_.reset();
  while (!sessions_.empty()) close(sessions_.begin()->second);
  if (retired_) loop_.stop_listening();
  const std::lock_guard lock(mutex_);
  status_.members = 0;
}

void Service::post(std::function<void(CoordinatorRole&, Time)> event) {
  loop_.post([this, event = std::move(event)] {
    if (role_) event(*role_, control_time());
    apply_effects();
  });
}

void Service::post_death(MemberId id, const char* evidence) {
  post([=](CoordinatorRole& role, Time now) { role.lose(id, evidence, now); });
}

Address Service::listen(const Address& address) {
  return loop_.listen(address, [this](auto connection) { open_session(std::move(connection)); });
}

Service::Session& Service::open_session(std::shared_ptr<Connection> connection) {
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

/// Moves the TCP connection from its own session to that of the ResumableConnection which its
/// greeting names.
void Service::resume(Session& session, const ResumableConnection::Greeting& greeting) {
  const std::shared_ptr<Connection> connection = session.connection;
  sessions_.erase(connection.get());
  if (!resumables_.contains(greeting.token)) {
    if (!greeting.is_new) {
      connection->send("unknown");
      return connection->close();
    }
    open_session(resumables_[greeting.token] = std::make_shared<ResumableConnection>()).token =
        greeting.token;
  } else if (role_ && role_->leader() != nullptr) {
    role_->leader()->note_outage();
  }
  resumables_.at(greeting.token)->resume(connection, greeting);
}

void Service::receive(Session& session, std::string_view text) {
  if (session.is_of_last_launch) return;
  if (session.member == MemberId::none && session.token.empty()) {
    if (const auto greeting = ResumableConnection::Greeting::parse(text))
      return resume(session, *greeting);
  }
  try {
    MemberMessage message = wire::decode_member_message(text);
    if (session.member == MemberId::none) return greet(session, std::move(message));
    if (role_) role_->receive(session.member, std::move(message), control_time());
  } catch (const wire::Malformed& error) {
    const End end{Terminated::Reason::refused, fmt::format("bad message: {}", error.what())};
    session.connection->send(wire::encode(CoordinatorMessage(end)));
    lose(session, "it sent a " + end.message);
  }
}

void Service::greet(Session& session, MemberMessage message) {
  const auto* rejoin = std::get_if<Rejoin>(&message);
  const auto* hello = std::get_if<Hello>(&message);
  const bool is_command = std::holds_alternative<Command>(message);
  const Hello* caller = rejoin != nullptr ? &rejoin->hello : hello;
  const std::string liveness_lock = caller != nullptr ? caller->peer.liveness_lock : "";
  // A spare is started for a job that is running, perhaps by another launcher.
  std::optional<std::string> job_name;
  if (caller != nullptr && caller->rank) job_name = caller->job_name;

  Admission reply = NotLeader{rejoin != nullptr && rejoin->successor_since < successor_since_};
  if (role_ && job_name && job_name_ && job_name != job_name_) {
    reply = refusal_of_other_job(*job_name, *job_name_);
  } else if (role_) {
    if (!rejoin && !hello && !is_command) throw wire::Malformed("it is no greeting");
    if (hello != nullptr && (master_.empty() || hello->rank == 0)) master_ = hello->master;
    reply = role_->greet(std::move(message), control_time());
  } else if (is_command) {
    reply = Answer{false, "no coordinator is there", true};
  }
  if (const auto* id = std::get_if<MemberId>(&reply)) {
    if (!job_name_) job_name_ = std::move(job_name);
    return admit(session, *id, liveness_lock);
  }
  session.connection->send(wire::encode(std::get<CoordinatorMessage>(reply)));
  close(session);
}

void Service::admit(Session& session, MemberId id, const std::string& liveness_lock) {
  if (const auto former = members_.find(id); former != members_.end()) close(*former->second);
  session.member = id;
  session.expires.reset();
  session.is_in_process = LivenessLockView::is_of_this_process(liveness_lock);
  members_[id] = &session;
  try {
    if (std::optional<LivenessLockView> view = LivenessLockView::open(liveness_lock)) {
      session.watch = std::make_unique<LivenessWatch>(
          std::move(*view), [this, id] { post_death(id, process_ended); });
    }
  } catch (const std::system_error& error) {
    log::warning("will see the death of member {} only by its connection: {}", number_of(id),
                 error.what());
  }
}

void Service::lose(Session& session, std::string evidence) {
  if (role_ && session.member != MemberId::none) {
    role_->lose(session.member, std::move(evidence), control_time());
  }
  close(session);
}

void Service::close(Session& session) {
  session.connection->close();
  members_.erase(session.member);
  resumables_.erase(session.token);
  sessions_.erase(session.connection.get());
}

Duration Service::tick() {
  const Time now = control_time();
  if (role_) role_->tick(now);
  apply_effects();
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    Session& session = (next++)->second;
    if (session.expires && now > *session.expires) close(session);
  }
  if (!role_) return 1s;
  const Policy* policy = role_->policy();
  return policy != nullptr ? policy->heartbeat_interval() : 20ms;
}

void Service::probe(MemberId id, const std::string& endpoint, Duration timeout) {
  if (!probed_.insert(id).second) return;
  loop_.probe(parse_address(endpoint), timeout, [this, id](EventLoop::ProbeResult result) {
    probed_.erase(id);
    post([id, result](CoordinatorRole& role, Time now) {
      if (result == EventLoop::ProbeResult::absent) role.lose(id, process_ended, now);
      if (result == EventLoop::ProbeResult::refused) role.note_refusal(id, now);
    });
  });
}

/// The member in this process gets its messages last. What it does next may kill the process, and
/// this thread with it. The other members must have their messages by then, because they can take
/// over only a job whose view they know.
void Service::send(const Effects& effects) {
  for (const bool is_in_process : {false, true}) {
    for (const auto& [to, message] : effects.messages) {
      Connection::Text text;
      for (const MemberId id :
           to == MemberId::none ? std::span(effects.initial_members) : std::span(&to, 1)) {
        const auto found = members_.find(id);
        if (found == members_.end() || found->second->is_in_process != is_in_process) continue;
        if (!text) text = std::make_shared<const std::string>(wire::encode(message));
        found->second->connection->send_shared({}, text);
        // The connection stays open, because the member closes it to show that it has got the End.
        if (std::holds_alternative<End>(message))
          found->second->expires = control_time() + idle_time;
      }
    }
  }
}

void Service::record(std::vector<trace::Event> events) {
  if (!journal_ || silenced_) return;
  // A stack dump is flushed at once, because the hung member may be this very process, which is
  // about to be killed.
  bool is_last_chance = false;
  for (trace::Event& event : events) {
    is_last_chance = is_last_chance || std::holds_alternative<trace::Stack>(event);
    journal_->record(std::move(event));
  }
  if (is_last_chance) journal_->flush(100ms);
}

void Service::update_status() {
  const Coordinator* leader = role_->leader();
  const std::lock_guard lock(mutex_);
  if (!status_.policy && role_->policy() != nullptr) status_.policy = *role_->policy();
  if (leader == nullptr) return;
  status_.members = leader->members().size();
  if (status_.members > 0) status_.restarting_since.reset();
  if (status_.outcome || !leader->outcome()) return;
  if (elector_ != nullptr) elector_->resign(!leader->may_have_rival());
  if (leader->outcome().value().restart) {
    status_.restarting_since = control_time();
    return;
  }
  status_.outcome = leader->outcome();
  status_.ended_at = leader->members().position();
  status_.has_stepped = leader->state().has_stepped;
}

void Service::apply_effects() {
  if (!role_) return;
  if (role_->is_superseded()) return yield_leadership();
  Effects effects = role_->effects();
  record(std::move(effects.events));
  for (const Peer& peer : effects.kills) {
    if (LivenessLockView::kill_owner(peer.liveness_lock)) post_death(peer.member, "it was killed");
  }
  // Before any message is sent, so that a launcher knows why a worker exits by the time it does.
  update_status();
  // Without a lease store, members on other machines know only the first coordinator's address. So
  // a successor listens there during its failover already, and keeps trying until that has won.
  const bool is_leader = role_->leader() != nullptr;
  if (also_at_ && (is_leader || elector_ == nullptr)) {
    try {
      if (is_on_this_machine(*also_at_)) listen(*also_at_);
      also_at_.reset();
    } catch (const std::system_error& error) {
      log::debug("newcomers must call {}: {}", to_string(address_), error.what());
      if (is_leader) also_at_.reset();
    }
  }
  for (const auto& [is_warning, text] : effects.log) {
    if (!silenced_) log::write(is_warning ? log::Level::warning : log::Level::info, text);
  }
  send(effects);
  if (const Coordinator* leader = role_->leader(); is_leader && leader->outcome()) {
    if (leader->outcome().value().restart) return begin_next_launch();
  }
  for (const auto& [id, endpoint] : effects.probes) {
    probe(id, endpoint, role_->policy()->heartbeat_timeout);
  }
  if (effects.proposal) propose_epoch(std::move(*effects.proposal));
  if (elector_ != nullptr) elector_->stand_aside(role_->stands_aside());
  if (role_->has_failed()) {
    elector_->resign(false);  // Only an elected successor can fail.
    step_down();
  }
}

/// A first coordinator has no elector until its first proposal, which claims the checkpoint folder.
void Service::propose_epoch(EpochRecord proposal) {
  if (elector_ != nullptr) return elector_->propose(std::move(proposal));
  const Options options{
      .master = master_, .job_key = job_key_, .checkpoint_dir = role_->policy()->checkpoint_dir};
  own_elector_ = std::make_unique<LeaderElector>(
      options, to_string(address_),
      LeaderElector::Hooks{
          [this](std::optional<EpochRecord> epoch) { commit_epoch(std::move(epoch)); },
          [this] { lose_leadership(); }});
  elector_ = own_elector_.get();
  elector_->claim_folder(role_->leader()->state().launch);
}

}  // namespace regroup
