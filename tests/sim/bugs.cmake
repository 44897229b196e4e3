# Bugs that the simulator must find: a name, a file of recovery/protocol, the text to replace,
# and the faulty text.
macro(bug name file right wrong)
  list(APPEND bugs ${name})
  set(${name}_file ${file})
  set(${name}_right "${right}")
  set(${name}_wrong "${wrong}")
endmacro()

bug(resumes_from_the_last_reporter planner/planner.cpp
    "std::max(furthest, survivor.report->progress->committed)" "survivor.report->progress->committed")
bug(counts_a_vote_as_a_commit planner/planner.cpp "survivor.report->progress->committed)"
    "survivor.report->progress->voted.value_or(survivor.report->progress->committed))")
bug(leads_without_the_silent coordinator/failover.cpp
    "known_.missing.empty() && has_valid_lease()" "now >= deadline_ || known_.missing.empty()")
bug(leads_with_no_valid_lease coordinator/failover.cpp
    "known_.missing.empty() && has_valid_lease()" "known_.missing.empty()")
bug(ignores_a_later_decision coordinator/failover.cpp
    "if (rejoin.view > known_.last.view.stamp())" "if (false)")
bug(resends_a_decision_as_new coordinator/admissions.cpp "Decision own = missed" "Decision own = last")
bug(forgets_an_unanswered_report member/follower.cpp "if (report_) emit(" "if (false) emit(")
bug(skips_the_lease_store coordinator/coordinator.cpp
    "if (is_epoch_committed(ready->decision))" "if (true)")
bug(evicts_before_probing_all coordinator/link_checker.cpp "if (due.empty()) {" "if (false) {")

# In the member's half.
bug(reports_no_vote member/member.cpp "if (transaction_ && transaction_->voted) report" "if (false) report")
bug(adopts_writes_under_the_old_position member/member.cpp "position_ == program_ && position_.step > 0" "false")
bug(keeps_what_it_wrote_while_catching_up member/member.cpp "&& position_ > call_end_)" "&& false)")
bug(unwinds_the_body_while_it_saves member/member.cpp "task_ == Task::save ||" "")
