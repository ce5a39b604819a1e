"""The shipped table uses these guards. No two that leave one phase hold at once."""

from phases.machine.expressions import Fact, Guard

features_waiting = Fact("features_waiting")
prompt_admitted = Fact("prompt_admitted")
chunk_ran = Fact("chunk_ran")
running = Fact("running")
speculating = Fact("speculating")
drafter_behind = Fact("drafter_behind")
drafter_ready = Fact("drafter_ready")
catch_up_ran = Fact("catch_up_ran")
proposed = Fact("proposed")
can_mix = Fact("can_mix")
can_overlap = Fact("can_overlap")
drafter_overlaps = Fact("drafter_overlaps")
features_needed = Fact("features_needed")
tokens_needed = Fact("tokens_needed")
out_of_room = Fact("out_of_room")
decode_in_flight = Fact("decode_in_flight")
verify_in_flight = Fact("verify_in_flight")

# The next target forward replaces what the last one left, so the drafter takes that before anything else.
drafter_first = Guard("drafter_first", features_waiting | verify_in_flight)
features_due = Guard("features_due", features_waiting & ~verify_in_flight)

# Running requests wait for one chunk in each round at most: it runs before the round, or else rides in it.
chunk_due = Guard("chunk_due", ~drafter_first & prompt_admitted & ~(running & (chunk_ran | can_mix)))
chunk_rides = Guard("chunk_rides", prompt_admitted & can_mix & ~chunk_ran)
round_due = Guard("round_due", ~drafter_first & ~chunk_due & running)
no_work = Guard("no_work", ~(drafter_first | prompt_admitted | running))

# A round lets the drafter catch up once, then drafts for the requests that are ready, or else decodes.
# A decode in flight hides the newest tokens from the drafter, so only another decode can follow it.
decode_ahead = Guard("decode_ahead", round_due & decode_in_flight)
catch_up_due = Guard("catch_up_due", round_due & ~decode_in_flight & drafter_behind & ~catch_up_ran)
draft_due = Guard("draft_due", round_due & ~decode_in_flight & ~catch_up_due & drafter_ready)
no_draft_due = Guard("no_draft_due", round_due & ~decode_in_flight & ~catch_up_due & ~drafter_ready)
decode_due = Guard("decode_due", no_draft_due & ~chunk_rides)
mixed_due = Guard("mixed_due", no_draft_due & chunk_rides)

# A step may stay in flight where the next one can be planned without guessing a length.
picks_needed = Guard(
    "picks_needed", speculating | features_needed | tokens_needed | out_of_room | (prompt_admitted & can_mix)
)
decode_overlaps = Guard("decode_overlaps", can_overlap & ~picks_needed)
verify_overlaps = Guard("verify_overlaps", can_overlap & drafter_overlaps)
