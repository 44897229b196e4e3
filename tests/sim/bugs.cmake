# Bugs that the simulator must find: a name, a file of recovery/protocol, and a text to replace.
macro(bug name file right wrong)
  list(APPEND bugs ${name})
  set(${name}_file ${file})
  set(${name}_right "${right}")
  set(${name}_wrong "${wrong}")
endmacro()

bug(resumes_from_the_last_reporter planner.cpp
    "std::max(furthest, survivor.report->progress->committed)" "survivor.report->progress->committed")
bug(counts_a_vote_as_a_commit planner.cpp "survivor.report->progress->committed)"
    "survivor.report->progress->voted.value_or(survivor.report->progress->committed))")
bug(takes_office_without_the_silent takeover.cpp
    "missing_.empty() && is_vouched_for()" "now >= deadline_ || missing_.empty()")
bug(takes_office_unvouched takeover.cpp "missing_.empty() && is_vouched_for()" "missing_.empty()")
bug(ignores_a_later_decision takeover.cpp "if (rejoin.view > last_.view.stamp())" "if (false)")
bug(resends_a_decision_as_new convene.cpp "Decision own = missed" "Decision own = last")
bug(forgets_an_unanswered_report follower.cpp "if (report_) emit(" "if (false) emit(")
bug(skips_the_arbiter decide.cpp "if (is_ratified(ready->decision))" "if (true)")
bug(evicts_before_surveying links.cpp "if (due.empty()) {" "if (false) {")

# In the member's half.
bug(reports_no_vote member.cpp "if (transaction_ && transaction_->voted) report" "if (false) report")
bug(adopts_writes_under_the_old_position member.cpp "position_ == program_ && position_.step > 0" "false")
bug(keeps_what_it_wrote_while_catching_up member.cpp "&& position_ > call_end_)" "&& false)")
bug(unwinds_the_body_while_it_saves member.cpp "task_ == Task::save ||" "")
